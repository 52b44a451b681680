"""The file objects that the app has left open."""

import gc
import io
from _io import _IOBase
from contextlib import suppress

_NATIVE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_COMPRESSION_MODULES = ("gzip", "bz2", "lzma", "compression")


def flush_open_files() -> None:
    """Write out what the interpreter's teardown would, for a process that skips it."""
    gc.unfreeze()  # or `get_objects` would omit what `gc.freeze` has moved
    files = [candidate for candidate in gc.get_objects() if issubclass(type(candidate), _IOBase)]
    flushes = [file.flush for file in files if type(file) in _NATIVE_TYPES]
    # A compressed file writes its trailer only on closing, and may sit between two native layers.
    closes = [file.close for file in files if type(file).__module__.startswith(_COMPRESSION_MODULES)]
    for call in (*flushes, *closes, *flushes):
        with suppress(OSError, ValueError, RuntimeError):
            call()
