"""A threaded daemon under supervise(). DAEMON_OPTIONS holds the keyword arguments; DAEMON_WORK is code for main()."""

import os
import threading
import time

from event_log import on_event, record_event, wait_while  # noqa: F401 (for DAEMON_WORK)

from worker_killer import retire, stopping, supervise  # noqa: F401


def run_thread():
    stopping.wait()
    time.sleep(0.1)
    record_event("thread finished")


def main():
    for _ in range(3):
        threading.Thread(target=run_thread).start()
    record_event("main")
    exec(os.environ.get("DAEMON_WORK", ""))
    stopping.wait()


supervise(main, on_event=on_event, **eval(f"dict({os.environ.get('DAEMON_OPTIONS', '')})"))
