"""What a suspended thread, task or greenlet is doing, from its live frames and their bytecode.

Each `frames` argument lists one stack, outermost frame first.
"""

import dis
import functools
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import NamedTuple

from .._killers import stack

QUEUE_MODULES = ("queue", "asyncio.queues", "multiprocessing.queues", "anyio.streams.memory", "janus")
SOCKET_READ_NAMES = {"recv", "recv_into", "recvfrom", "sock_recv"}
STREAM_MODULES = ("ssl", "asyncio.streams", "aiohttp.streams", "httpcore", "websockets")
ENDLESS_ITERATORS = {"count", "cycle", "repeat", "iter"}


class Loop(NamedTuple):
    """A `while`, an `async for`, or a `for` over an endless iterator."""

    offsets: range
    names: frozenset[str]


def find_loop(frame: FrameType) -> Loop | None:
    """Return the outermost loop without a fixed number of iterations in which `frame` is running."""
    loops = (loop for loop in _find_loops(frame.f_code) if frame.f_lasti in loop.offsets)
    return max(loops, key=lambda loop: len(loop.offsets), default=None)


def can_return(code: CodeType) -> bool:
    """Return False if `code` ends only by an exception. The compiler omits the return after an endless loop."""
    return any(instruction.opname == "RETURN_VALUE" for instruction in dis.get_instructions(code))


def waits_on_queue(frames: list[FrameType]) -> bool:
    return any(_is_queue_read(frame) for frame in frames)


def is_idle_consumer(frames: list[FrameType]) -> bool:
    """Return True for a loop that waits on a queue, and so has no work to finish."""
    index = next((index for index, frame in enumerate(frames) if _is_queue_read(frame)), 0)
    return any(map(find_loop, frames[:index]))


def is_waiting_in_loop(frames: list[FrameType]) -> bool:
    """Return True if `frames[0]` is between two iterations of its loop, rather than in a job."""
    is_waiting = waits_on_queue(frames) or _has_wait_name(_get_line_names(frames[0]))
    return is_waiting and find_loop(frames[0]) is not None


def wakes_by_itself(frames: list[FrameType], loop: Loop) -> bool:
    """Return True if a timer, rather than input, begins each iteration of `loop`, in which `frames[0]` is running."""
    has_timeout = "timeout" in loop.names or any(frame.f_locals.get("timeout") is not None for frame in frames[1:])
    is_untimed_wait = frames[-1].f_code.co_name == "wait" and len(frames) > 1 and not has_timeout
    if waits_on_queue(frames) or is_untimed_wait:
        return False
    if _has_wait_name(_get_line_names(frames[0])):
        return True
    innermost_names = {frames[-1].f_code.co_name, *_get_line_names(frames[-1])}
    return not _reads_queue(frames[0], loop) and _has_wait_name(loop.names | innermost_names)


def is_subscriber(frames: list[FrameType]) -> bool:
    """Return True if `frames[0]` is in a loop, or in an iterator, that waits for input from a socket."""
    code, loop = frames[0].f_code, find_loop(frames[0])
    is_iterating = dis.opname[code.co_code[frames[0].f_lasti]] == "FOR_ITER"
    if not (loop or is_iterating) or (loop and _reads_queue(frames[0], loop)):
        return False
    names = {*(frame.f_code.co_name for frame in frames[1:]), *_get_line_names(frames[-1])}
    reads_socket = SOCKET_READ_NAMES & names or any(stack.is_in_module(frame, *STREAM_MODULES) for frame in frames)
    return bool(reads_socket) and not stack.is_in_module(frames[-1], "multiprocessing")


def _is_queue_read(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("get", "receive") and stack.is_in_module(frame, *QUEUE_MODULES)


def _reads_queue(frame: FrameType, loop: Loop) -> bool:
    """Return True if `loop` calls `get` and names a queue: a consumer, which is running a job at present."""
    scopes = (frame.f_locals, frame.f_globals, getattr(frame.f_locals.get("self"), "__dict__", {}))
    type_names = (type(scope.get(name)).__name__ for scope in scopes for name in loop.names)
    return "get" in loop.names and any(name.endswith("Queue") for name in type_names)


def _has_wait_name(names: Iterable[str]) -> bool:
    return any("sleep" in name or name in ("wait", "wait_for", "wait_async") for name in names)


def _get_line_names(frame: FrameType) -> frozenset[str]:
    return _get_names(item for item in dis.get_instructions(frame.f_code) if item.line_number == frame.f_lineno)


def _get_names(instructions: Iterable[dis.Instruction]) -> frozenset[str]:
    """Return the variables and attributes that `instructions` use. One instruction can load two variables."""
    values = [item.argval for item in instructions if item.opcode not in dis.hasconst]
    flattened = (part for value in values for part in (value if isinstance(value, tuple) else (value,)))
    return frozenset(name for name in flattened if isinstance(name, str))


@functools.lru_cache(maxsize=1024)
def _find_loops(code: CodeType) -> list[Loop]:
    instructions, loops = list(dis.get_instructions(code)), []
    for jump in instructions:
        if jump.opname == "JUMP_BACKWARD":  # an `await` uses another opcode
            offsets = range(jump.argval, jump.offset + 1)
            body = [item for item in instructions if item.offset in offsets]
            head = next(item for item in body if item.opname != "EXTENDED_ARG")
            head_names = _get_names(item for item in instructions if item.line_number == head.line_number)
            if head.opname != "FOR_ITER" or (head_names & ENDLESS_ITERATORS and "range" not in head_names):
                loops.append(Loop(offsets, _get_names(body)))
    return loops
