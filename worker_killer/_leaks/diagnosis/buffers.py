"""The native buffers of NumPy, Arrow and TLS objects, which `__sizeof__` omits. Only their C code runs."""

import array
import ctypes
import mmap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

BufferReader = Callable[[Any], Iterator[tuple[int, int]]]
"""Yields for each buffer of an object an address inside it, and its size."""

CERTIFICATE_BYTES = 5000  # that OpenSSL allocates for one parsed certificate, approximately
_SIZED_OWNERS = (bytes, bytearray, memoryview, array.array, mmap.mmap)


def create_numpy_reader(ndarray: type, members: Mapping[str, Any]) -> BufferReader:
    """Return a reader for arrays whose data belongs to an opaque object, as after a conversion from Arrow."""

    def iter_buffers(value: Any) -> Iterator[tuple[int, int]]:
        owner = members["base"].__get__(value)
        if owner is not None and not issubclass(type(owner), (ndarray, *_SIZED_OWNERS)):
            yield _locate(members["__array_interface__"].__get__(value)["data"][0], members["nbytes"].__get__(value))

    return iter_buffers


def create_arrow_reader(class_name: str, members: Mapping[str, Any]) -> BufferReader | None:
    """Return a reader for the class `pyarrow.lib.<class_name>`, whose attributes are `members`, if it has data."""
    if class_name == "_Tabular":
        return lambda table: _iter_arrow_buffers(members["columns"].__get__(table))
    if class_name == "ChunkedArray":
        return lambda column: _iter_arrow_buffers([column])
    if class_name == "Array":
        return lambda chunk: (_locate(buffer.address, buffer.size) for buffer in members["buffers"](chunk) if buffer)
    if class_name == "Buffer":
        return lambda buffer: iter([_locate(members["address"].__get__(buffer), members["size"].__get__(buffer))])
    return None


def create_tls_reader(members: Mapping[str, Any]) -> BufferReader:
    """Return a reader for `ssl.SSLContext`, each of which has its own copy of the CA certificates."""

    def iter_buffers(context: Any) -> Iterator[tuple[int, int]]:
        address = ctypes.c_size_t.from_address(id(context) + object.__basicsize__).value  # its SSL_CTX
        yield address, members["cert_store_stats"](context)["x509"] * CERTIFICATE_BYTES

    return iter_buffers


def _locate(address: int, size: int) -> tuple[int, int]:
    """Return the middle of a buffer and its size, as a new buffer may begin on an old page."""
    return address + size // 2, size


def _iter_arrow_buffers(columns: list[Any]) -> Iterator[tuple[int, int]]:
    for column in columns:
        if _has_python_type(column.type):  # Wrapping its chunks would call the type's methods.
            continue
        for chunk in getattr(column, "chunks", [column]):
            yield from (_locate(buffer.address, buffer.size) for buffer in chunk.buffers() if buffer)


def _has_python_type(arrow_type: Any) -> bool:
    return any(base.__name__ == "BaseExtensionType" for base in type(arrow_type).__mro__)
