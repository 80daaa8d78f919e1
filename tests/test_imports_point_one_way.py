"""The direction of imports in docs/architecture.md. Those inside functions count too."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# Each may import only from itself and from the lines above it.
LAYERS = [
    {"memory", "runtime"},
    {"data"},
    {"verdicts"},
    {"models"},
    {"checkpoints", "swap"},
    {"scoring"},
    {"training"},
    {"plots"},
    {"demo"},
    {"__init__", "cli"},
    {"__main__"},
]
FACES = {
    "_torch",
    "checks",
    "choices",
    "fused",
    "fusion",
    "modules",
    "nn",
    "patterns",
    "pixels",
    "precision",
    "reference",
    "selftest",
}


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def module_named(name):
    """The file that an import of this dotted name reads, or None for another project's."""
    while name:
        path = ROOT / name.replace(".", "/")
        for file in (path.with_suffix(".py"), path / "__init__.py"):
            if file.exists():
                return name_of(file)
        name = name.rpartition(".")[0]
    return None


def imports_of(path):
    names = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), name_of(path.parent))
            names += [f"{source}.{alias.name}" for alias in node.names]
    return set(map(module_named, names)) - {None}


def graph_of(package):
    return {name_of(path): imports_of(path) for path in (ROOT / package).rglob("*.py")}


@pytest.fixture(scope="module")
def graph():
    return graph_of("s2fnet")


def test_s2fnet_imports_only_what_lies_below_and_the_faces_of_the_kernels(graph):
    assert {module.split(".")[1] for module in graph} == set().union(*LAYERS)
    for module, imported in graph.items():
        room = module.split(".")[1]
        level = next(number for number, layer in enumerate(LAYERS) if room in layer)
        allowed = {f"s2fnet.{name}" for name in {room}.union(*LAYERS[:level])}
        allowed |= {f"s2f_kernels.{name}" for name in (*FACES, "__init__")}
        assert {".".join(name.split(".")[:2]) for name in imported} <= allowed, module


def test_s2fnet_has_no_cycle(graph):
    assert set(TopologicalSorter(graph).static_order()) >= graph.keys()


def test_the_kernels_know_nothing_else_of_ours():
    imported = set().union(*graph_of("s2f_kernels").values())
    assert {name.partition(".")[0] for name in imported} == {"s2f_kernels"}
