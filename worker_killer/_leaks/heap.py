"""C allocator statistics."""

import functools

import psutil

PROBE_BYTES = 100_000  # bytes: below the size at which glibc maps a block, so that freeing it changes no threshold


def get_used_bytes() -> int:
    """Return the bytes that malloc has allocated. Meaningful only if `is_visible()`."""
    info = psutil.heap_info()
    return int(info.heap_used + info.mmap_used)


@functools.cache
def is_visible() -> bool:
    """Return True if malloc's statistics are usable. They are not on musl, or with a replacement allocator."""
    if not hasattr(psutil, "heap_info"):
        return False
    return any(_detects_allocation() for _ in range(5))  # other threads allocate and free meanwhile


def _detects_allocation() -> bool:
    before = get_used_bytes()
    block = bytes(PROBE_BYTES)
    return abs(get_used_bytes() - before - len(block)) < PROBE_BYTES / 4
