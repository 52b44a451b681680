"""Waking a server's main loop at the kill."""

import asyncio
import time

import pytest

from worker_killer._killers.shutdown import interrupt_sleep


async def main_loop(delay):
    await asyncio.sleep(delay)


@pytest.mark.parametrize("loop_module", ["asyncio", "uvloop"])
@pytest.mark.parametrize("delay", [600, 0.01], ids=["asleep", "timer is already due"])
def test_sleep_ends_without_an_error(loop_module, delay):
    async def main():
        (loop := asyncio.get_running_loop()).set_exception_handler(lambda _, context: errors.append(context))
        task = asyncio.create_task(main_loop(delay))
        await asyncio.sleep(0)
        interrupt_sleep(loop, __name__, "main_loop")
        time.sleep(0.02)
        await asyncio.wait_for(task, 20)

    errors, loop_factory = [], pytest.importorskip(loop_module).new_event_loop
    asyncio.run(main(), loop_factory=loop_factory)
    assert errors == []
