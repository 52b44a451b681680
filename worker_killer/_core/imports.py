"""Forces eager imports, even in a program that runs with `-X lazy_imports=all`.

A lazy import would happen later, on our own thread. If a preloading master forked just then, its worker would inherit
half a module, and never be recycled.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def force_eager_imports() -> Iterator[None]:
    if not hasattr(sys, "get_lazy_imports") or sys.get_lazy_imports() != "all":  # mod_wsgi is tested on Python 3.14
        yield
        return
    sys.set_lazy_imports("normal")
    try:
        yield
    finally:
        sys.set_lazy_imports("all")
