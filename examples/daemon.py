"""A daemon with several threads, which is restarted after a crash and recycled at max_memory or max_age.

python daemon.py, and then: worker-killer list; worker-killer recycle mailer; worker-killer stop mailer
"""

import os
import threading

from worker_killer import stopping, supervise


def send_mail(thread_index):
    while not stopping.wait(1):
        print(f"pid {os.getpid()}, thread {thread_index}: sending", flush=True)
    print(f"pid {os.getpid()}, thread {thread_index}: finished", flush=True)


def main():
    threads = [threading.Thread(target=send_mail, args=(thread_index,)) for thread_index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    supervise(main, name="mailer", singleton=True, max_memory="256MiB", max_age="1d")
