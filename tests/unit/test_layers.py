"""Imports point downward, and form no cycle."""

import ast
from importlib.util import resolve_name

import pytest

from .helpers import ROOT

# Top to bottom. A module may import from its own package, and from the rows below its own.
LAYERS = [
    {"__init__", "__main__"},
    {"_cli", "_autoload"},
    {"gunicorn", "uvicorn", "prometheus", "opentelemetry", "jobs", "_supervise"},
    {"_middleware", "_metrics"},
    {"_http"},
    {"_worker"},
    {"_limiters", "_killers", "_leaks"},
    {"supervisor"},
    {"_coordinator"},
    {"_pool"},
    {"_core", "_system"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def find_imported_names(path):
    """Yield the absolute name of each import in `path`, including those in functions and under TYPE_CHECKING."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.fixture(scope="module")
def import_graph():
    """Return the project's modules, each with the set of the project's modules that it imports."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (*(ROOT / "worker_killer").rglob("*.py"), ROOT / "_worker_killer_startup.py")
    }
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in find_imported_names(path)}
        & paths.keys()
        for module, path in paths.items()
    }
    assert sum(map(len, graph.values())) > 100
    return graph


def get_layer_name(module):
    return f"{module}.__init__".split(".")[1]


def find_reachable_modules(graph, start):
    reachable, pending = set(), [start]
    while pending:
        new_modules = graph[pending.pop()] - reachable
        reachable |= new_modules
        pending += new_modules
    return reachable


def test_no_module_imports_from_a_higher_or_sibling_layer(import_graph):
    violations = [
        (importer, imported)
        for importer, modules in import_graph.items()
        for imported in modules - {"_worker_killer_startup"}
        if get_layer_name(importer) != get_layer_name(imported)
        if DEPTH[get_layer_name(importer)] >= DEPTH[get_layer_name(imported)]
    ]
    assert violations == []


def test_startup_module_has_no_import_statement_for_the_package(import_graph):
    assert import_graph["_worker_killer_startup"] == set()


def test_no_import_cycle_exists(import_graph):
    reachable = {module: find_reachable_modules(import_graph, module) for module in import_graph}
    cycles = {
        tuple(sorted(other for other in modules if module in reachable[other]))
        for module, modules in reachable.items()
        if module in modules
    }
    assert not cycles, f"each of these groups of modules contains an import cycle: {sorted(cycles)}"
