"""The Dramatiq app, with a broker that delays a worker's second fetch until its consumer thread is stopped."""

import threading
import time

from queues import broker

original_fetch = broker.do_fetch
batches = []


def fetch_after_stop(queue, count):
    if queue != "default":
        return original_fetch(queue, count)
    while batches and threading.current_thread().running:
        time.sleep(0.01)
    batches.append(original_fetch(queue, 4))
    return batches[-1]


broker.do_fetch = fetch_after_stop
