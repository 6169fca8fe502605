"""Imports run one way, type-only ones included."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import pyrometer

PACKAGE = Path(pyrometer.__file__).parent
LAYERS = [
    "collector",
    "threads",
    "errors",
    "data",
    "diagnostics",
    "density",
    "guides",
    "inference",
    "models",
    "decisions",
    "report",
    "api",
    "cli",
]
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
}


def imported(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names if each.name in TREES)
        elif isinstance(node, ast.ImportFrom) and node.module in TREES:
            yield from (full if (full := f"{node.module}.{each.name}") in TREES else node.module for each in node.names)


GRAPH = {module: set(imported(module)) for module in TREES}


def test_there_is_no_cycle():
    assert len(list(TopologicalSorter(GRAPH).static_order())) == len(GRAPH)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    modules = [module for module in GRAPH if module.split(".")[1:2] == [layer]]
    used = {other.split(".")[1] for module in modules for other in GRAPH[module] if "." in other}
    assert modules
    assert used <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_a_newcomer_meets_few_files_first():
    assert len(list((PACKAGE / "inference").glob("*.py"))) <= 14


def test_a_small_fit_imports_nothing_slow():
    program = """
import sys, pyro, pyro.distributions as dist, torch, pyrometer as pmr
def model(y):
    pyro.sample("y", dist.Normal(pyro.sample("a", dist.Normal(0, 1)), pyro.sample("s", dist.HalfNormal(1))), obs=y)
for method in ("auto", "nuts"):
    pmr.fit(pmr.Problem(model, torch.linspace(0, 1, 20)), method).summary()
print(*{"arviz_stats", "matplotlib", "scipy.sparse", "scipy.special", "sympy"} & sys.modules.keys())
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "\n"
