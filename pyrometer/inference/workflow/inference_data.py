"""A fit as ArviZ takes it."""

import warnings
from typing import Any

import numpy as np

from pyrometer.inference.method import Context
from pyrometer.inference.posterior import Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.workflow.forward import first_draw
from pyrometer.inference.workflow.predictive import log_likelihood, pointwise

_STATISTICS = {"diverging": "diverging", "energy": "energy", "log_density": "lp", "steps": "n_steps"}
_MOST_LOG_LIKELIHOODS = 100_000_000  # 800 MB


def inference_data(draws: Sites, traces: Sites, problem: Problem | None, params: Sites, context: Context) -> Any:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # 0.23 announces 1.x on import
        import arviz

    statistics = {theirs: traces[own] for own, theirs in _STATISTICS.items() if own in traces}
    groups: dict[str, Sites] = {"posterior": draws, "sample_stats": statistics}
    if problem is not None:
        groups = _with_log_likelihood(groups, problem, params, context)
    named = {group: _renamed(values) for group, values in groups.items() if values}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(More chains|dimension to be longer)")  # as a GPU's run has
        return arviz.from_dict(**named) if arviz.__version__.startswith("0.") else arviz.from_dict(named)


def _with_log_likelihood(
    groups: dict[str, Sites], problem: Problem, params: Sites, context: Context
) -> dict[str, Sites]:
    forward, first = pointwise(problem, first_draw(groups["posterior"], context.device), params, context)
    size = sum(each.size for each in first.values())
    count = max((int(np.prod(each.shape[:2])) for each in groups["posterior"].values()), default=1)
    step = 1 + size * count // _MOST_LOG_LIKELIHOODS
    groups = {group: {name: each[:, ::step] for name, each in values.items()} for group, values in groups.items()}
    return groups | {"log_likelihood": log_likelihood(forward, groups["posterior"], size, context) if size else {}}


def _renamed(sites: Sites) -> dict[str, np.ndarray]:
    """ArviZ keeps two names for its dimensions, and reads a slash as a path."""
    return {
        f"{name}_" if name in ("chain", "draw") else name.replace("/", "."): values for name, values in sites.items()
    }
