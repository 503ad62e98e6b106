"""Imports run one way: models -> nn -> ops -> {reference, kernels -> runtime}."""

import ast

import pytest
from toolchain import ROOT

# A part may import those of earlier levels, and none of its own level but itself.
LEVELS = [
    {"atomic", "display", "dtypes", "origin", "version"},
    {"adamw_layout", "delta_layout", "phalanx_layout"},
    {"runtime", "reference"},
    {"kernels"},
    {"ops", "arrays", "state"},
    {"files", "graph", "profiler", "user_kernel"},
    {"nn"},
    {"optim"},
    {"models"},
    {"testing"},
    {"cli"},
    {"__main__", "__init__"},
]
LEVEL_OF = {part: level for level, parts in enumerate(LEVELS) for part in parts}
# Ops take and make states and arrays, which are built on the copy op.
MUTUAL = {"ops", "arrays", "state"}
SOURCES = sorted(ROOT.glob("cuspear/**/*.py"))


def part_of(path):
    return path.relative_to(ROOT).parts[1].removesuffix(".py")


def imported_by(path):
    """Dotted names, as lists, from every import statement, those inside functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def parts_imported_by(part):
    names = (name for path in SOURCES if part_of(path) == part for name in imported_by(path))
    return {name[1] for name in names if name[0] == "cuspear"} - {part}


@pytest.mark.parametrize("part", sorted(set(map(part_of, SOURCES))))
def test_a_part_imports_only_lower_ones(part):
    others = parts_imported_by(part) - (MUTUAL if part in MUTUAL else set())
    assert {other for other in others if LEVEL_OF[other] >= LEVEL_OF[part]} == set()


def test_kernels_and_references_are_independent():
    assert "reference" not in parts_imported_by("kernels")
    assert parts_imported_by("reference").isdisjoint({"kernels", "runtime"})


@pytest.mark.parametrize("part", ["nn", "models", "optim"])
def test_layers_reach_kernels_only_through_ops(part):
    assert parts_imported_by(part).isdisjoint({"kernels", "reference"})


@pytest.mark.parametrize(
    ("library", "parts"), [("torch", set()), ("cupy", {"runtime"}), ("cuda", {"runtime"})]
)
def test_who_imports_a_library(library, parts):
    assert {
        part_of(path) for path in SOURCES if any(name[0] == library for name in imported_by(path))
    } == parts
