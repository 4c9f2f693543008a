"""Each part of the package imports only from the parts below it."""

import ast
from pathlib import Path

import pytest

import surestep

ROOT = Path(surestep.__file__).parent
# From the top down. Parts on one line may not import each other.
LAYERS = [
    "__main__",
    "cli",
    "bench server",
    "compare train",
    "generation",
    "__init__ sliced",
    "recompute lora warmup parallel tuning",
    "runtime",
    "runtime.step_cache",
    "runtime.recovery",
    "runtime.executors",
    "runtime.guards",
    "runtime.quantizing runtime.attention",
    "runtime.stats",
    "runtime.dispatch",
    "runtime.patching runtime.options",
    "models",
    "blocks",
    "weights",
    "ops",
    "kernels",
    "utils",
    "errors",
]
DEPTHS = {part: depth for depth, line in enumerate(LAYERS) for part in line.split()}


def part_of(module):
    names = module.split(".")[1:]
    return next((part for part in (".".join(names[:2]), *names[:1]) if part in DEPTHS), "__init__")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    modules = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")
    }
    return [(module, imported) for module, path in modules.items() for imported in imports_of(path)]


def test_every_folder_has_a_layer():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} <= DEPTHS.keys()


def test_imports_point_down(imports):
    own = [(module, imported) for module, imported in imports if imported.split(".")[0] == "surestep"]
    upward = [
        (module, imported)
        for module, imported in own
        if part_of(module) != part_of(imported) and DEPTHS[part_of(imported)] <= DEPTHS[part_of(module)]
    ]
    assert len(own) > 100 and upward == []


def test_the_source_uses_no_mocks(imports):
    assert [pair for pair in imports if pair[1].startswith(("unittest", "mock"))] == []
