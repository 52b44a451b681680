"""The pages that a forked worker still shares. Taking a reference to an object on one would copy that page."""

import ctypes
import mmap
import os
import re
from bisect import bisect
from contextlib import suppress
from typing import Any

MIN_SHARED_BYTES = 1024**2
_PRESENT, _FILE, _EXCLUSIVE = 0x80, 0x20, 0x01  # in the highest byte of an entry of /proc/self/pagemap
_IS_SHARED = bytes(flags & (_PRESENT | _FILE | _EXCLUSIVE) == _PRESENT for flags in range(256))
_get_item_address = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)(
    ("PyDict_GetItem", ctypes.pythonapi)
)


class SharedPages:
    def __init__(self, ranges: list[int]) -> None:
        """Find the shared anonymous pages in `ranges`, which alternates start and end addresses."""
        self._bounds: list[int] = []
        with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as file:  # gVisor has none
            for start, end in zip(ranges[::2], ranges[1::2], strict=True):
                entries = os.pread(file.fileno(), (end - start) // mmap.PAGESIZE * 8, start // mmap.PAGESIZE * 8)
                flags = bytes(entry >> 56 for entry in memoryview(entries).cast("Q"))
                for run in re.finditer(b"\1+", flags.translate(_IS_SHARED)):
                    self._bounds += start + run.start() * mmap.PAGESIZE, start + run.end() * mmap.PAGESIZE
        self.size = sum(self._bounds[1::2]) - sum(self._bounds[::2])

    def has(self, address: int) -> bool:
        return bool(bisect(self._bounds, address) & 1)

    def is_unused(self, value: object) -> bool:
        """Return True if `value` has not been used since the fork, so that it leads to no growth. The interpreter
        reads a dict of attributes, a tuple of cells and a class without taking a reference, so those may have been."""
        return (
            self.size >= MIN_SHARED_BYTES and self.has(id(value)) and not issubclass(type(value), (dict, tuple, type))
        )

    def filter_private(self, namespace: dict[Any, Any], names: list[str]) -> list[str]:
        """Return `names` without those whose value is on a shared page, and so has not been used since the fork."""
        if self.size < MIN_SHARED_BYTES:
            return names
        return [name for name in names if not self.has(_get_item_address(id(namespace), id(name)))]
