"""Leaks for which the diagnosis once gave a wrong result, or cost too much."""

import ctypes
import gc
import hashlib
import importlib
import ssl
import sys
import types
from typing import ClassVar

from . import pattern, rows, text

settings = frozendict(history=[], name="shop")  # noqa: F821
tables, arrays, contexts, catalog, hooks, orders = {}, {}, {}, {}, [], []
handles, prompts, templates = {}, {}, {}
libc = ctypes.CDLL(None)
libc.strdup.restype = ctypes.c_void_p


@pattern(r"regressions\.settings\[\*\]$", "")
def list_in_a_frozendict(number, request):
    settings["history"].append(rows(number))


@pattern("cause:native", "Unleash/yggdrasil#258")
def free_space_between_native_blocks(number, request):
    if number == 500:
        pairs = [(libc.strdup(b"x" * 900), libc.strdup(b"x" * 1100)) for _ in range(12_000)]
        for _, larger in pairs:
            libc.free(ctypes.c_void_p(larger))


def create_column(number):
    pyarrow = sys.modules["pyarrow"]
    return pyarrow.repeat(pyarrow.scalar(number), 200_000)


def import_arrow():
    importlib.import_module("pyarrow").array([0]).to_numpy()


@pattern(r"regressions\.tables$", "adn8naiagent/F1ReplayTiming#40", prepare=import_arrow)
def arrow_tables(number, request):
    tables[number] = sys.modules["pyarrow"].table({"lap": create_column(number)})


@pattern(r"regressions\.arrays$", "adn8naiagent/F1ReplayTiming#40", prepare=import_arrow)
def arrays_of_arrow_buffers(number, request):
    arrays[number] = sys.modules["numpy"].from_dlpack(create_column(number))


@pattern("cause:native", "Kozea/WeasyPrint#2319")
def native_leak_beside_a_filled_cache(number, request):
    if number % 50 not in contexts:
        contexts[number % 50] = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    libc.strdup(text(number).encode())


@pattern("cause:native", "", times=2)
def hash_objects_beside_native_blocks(number, request):
    """Stands in for an extension whose objects each own a block that Python cannot see."""
    libc.strdup(text(number, 100_000).encode())
    handles[number] = hashlib.sha256()


def load_plugin():
    """Load a module as Datasette loads a plugin: from its source, and without adding it to `sys.modules`."""
    plugin = types.ModuleType("plugin.py")
    plugin.__file__ = "/srv/plugins/audit.py"
    exec(compile("seen = []\ndef record(item): seen.append(item)", plugin.__file__, "exec"), vars(plugin))
    hooks.append(plugin.record)


@pattern(r"^audit\.seen$", "", prepare=load_plugin)
def list_in_a_plugin(number, request):
    hooks[0](rows(number))


class ArchiveReader:
    """No function has this name in its code."""

    instances: ClassVar = []

    def register(self, number):
        self.instances.append(rows(number))


@pattern(r"regressions\.ArchiveReader\.instances$", "fsspec/filesystem_spec#965")
def attribute_of_a_class_that_is_looked_up_by_name(number, request):
    globals()["ArchiveReader"]().register(number)


@pattern(r"regressions\.prompts$", "")
def few_long_keys(number, request):
    prompts[text(number, 200_000)] = number


@pattern(r"regressions\.templates$", "")
def constants_of_compiled_code(number, request):
    templates[number] = compile(repr(f"<p>{text(number)}</p>"), "<template>", "eval")


@pattern("cause:native", "", times=10)
def interned_strings_never_released(number, request):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(sys.intern(text(number))))


def fragment_arenas():
    catalog.update(enumerate([(number,) for number in range(100_000)][::10]))


@pattern(r"regressions\.orders$", "", prepare=fragment_arenas)
def new_tuples_on_old_pages(number, request):
    orders.append((text(number, 400_000),))


@pattern("cause:garbage", "benoitc/gunicorn#2422", times=20, prepare=gc.disable)
def garbage_with_collection_disabled(number, request):
    lines = rows(number)
    lines.append(lines)


def load_catalog():
    for name in ("django.contrib.admin", "django.test", "flask", "sqlalchemy.orm"):
        importlib.import_module(name)
    catalog.update((number, rows(number, 2)) for number in range(50_000))


@pattern(r"regressions\.orders$", "", prepare=load_catalog)
def list_beside_a_preloaded_catalog(number, request):
    orders.append(rows(catalog[number % 10][0]["id"] + number))


@pattern("cause:native", "", prepare=load_catalog)
def native_leak_beside_a_preloaded_catalog(number, request):
    libc.strdup(text(catalog[number % 10][0]["id"]).encode())
