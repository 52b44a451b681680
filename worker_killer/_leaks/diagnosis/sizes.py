"""Measure how many of an object's bytes are new since the baseline."""

from bisect import bisect

from .baseline import Baseline
from .objects import TypeInfo

MAX_SMALL_BYTES = 512  # Larger objects are in malloc's heap, not in Python's arenas.
LARGE_OBJECT = 64 * 1024
MIN_BUFFER_BYTES = 4096  # A smaller buffer is not checked for other owners.


class SizeMeter:
    def __init__(self, baseline: Baseline) -> None:
        self._bounds = baseline.bounds
        self._baseline_heap = baseline.stats.malloc_used or baseline.stats.resident
        self._buffer_addresses: set[int] = set()

    def _is_new(self, address: int) -> bool:
        return not bisect(self._bounds, address) & 1

    def get_new_bytes(self, value: object, info: TypeInfo, referent_count: int) -> int:
        """Return the new bytes of `value` itself. A buffer that several objects share is counted for the first."""
        try:
            size = info.size(value)
            if self._is_new(id(value)):
                size += info.header + (16 + 8 * referent_count) * info.has_inline_values
            elif size < LARGE_OBJECT or not self._has_grown(value, info, size):
                size = 0
            return size + self._get_buffer_bytes(value, info) if info.buffers else size
        except Exception:  # an extension object that is closed or partly initialized
            return 0

    def _has_grown(self, value: object, info: TypeInfo, size: int) -> bool:
        """An old object has grown if its data is new, or exceeds the baseline heap. A stream is assumed to have."""
        if size > self._baseline_heap or info.is_stream:
            return True
        return (address := info.data_address(value)) != id(value) and self._is_new(address + size // 8)

    def _get_buffer_bytes(self, value: object, info: TypeInfo) -> int:
        total = 0
        for address, size in info.buffers(value) if info.buffers else ():
            if address not in self._buffer_addresses and self._is_new(address):
                total += size
                if size >= MIN_BUFFER_BYTES:
                    self._buffer_addresses.add(address)
        return total
