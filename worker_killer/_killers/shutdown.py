"""Stop signals and exit handlers, as several adapters need them."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from types import FrameType
from typing import Any

from . import stack


def exit_before_teardown(final_step: Callable[[], None] = lambda: None) -> None:
    """Make the process exit as soon as its atexit handlers and then `final_step` have run, with no teardown."""

    def exit_process() -> None:
        atexit.unregister(exit_process)
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        final_step()
        os._exit(0)

    atexit.register(exit_process)


def run_exit_handlers(timeout: float) -> None:
    """Run the atexit handlers for up to `timeout` seconds, before a forced exit that would skip them."""
    thread = threading.Thread(target=atexit._run_exitfuncs, name="worker_killer atexit", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # no thread starts once the main one has ended
        thread.run()
    else:
        thread.join(timeout)


def interrupt_sleep(loop: Any, module: str, function: str) -> None:
    """End the `asyncio.sleep` in which a server's main loop waits between two checks of its stop flag."""

    def wake() -> None:
        for task in sys.modules["asyncio"].all_tasks():
            for caller, callee in pairwise(stack.iter_task_frames(task)):
                is_main_loop = caller.f_code.co_name == function and stack.is_in_module(caller, module)
                variables = callee.f_locals if is_main_loop and callee.f_code.co_name == "sleep" else {}
                if (timer := variables.get("h")) and not variables["future"].done():
                    timer.cancel()  # It may already be due, and would set the result again.
                    variables["future"].set_result(None)

    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(wake)


def chain_signal(signal_number: int, should_defer: Callable[[], object]) -> None:
    """Call `should_defer` before the signal's handler, and skip that if it returns True. Only on the main thread."""
    previous_handler = signal.getsignal(signal_number)

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        if should_defer():
            return
        if callable(previous_handler):
            previous_handler(signal_number, frame)
        else:
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)

    if callable(previous_handler) or previous_handler == signal.SIG_DFL:
        with suppress(ValueError):
            signal.signal(signal_number, handle_signal)


def chain_stop_signals(handler: Callable[..., object]) -> None:
    chain_signal(signal.SIGTERM, handler)
    chain_signal(signal.SIGINT, lambda: handler(is_urgent=True))
