"""A fit as ArviZ takes it."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pyrometer.inference.forward import first_draw
from pyrometer.inference.posterior import Sites
from pyrometer.inference.predictive import log_likelihood, pointwise
from pyrometer.inference.problem import Problem

if TYPE_CHECKING:
    from pyrometer.inference.fit import Fit

_STATISTICS = {"diverging": "diverging", "energy": "energy", "log_density": "lp", "steps": "n_steps"}
_MOST_LOG_LIKELIHOODS = 100_000_000


def inference_data(fit: Fit, problem: Problem | None) -> Any:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # 0.23 announces 1.x on import
        import arviz

    traces = fit.diagnostics.traces
    statistics = {theirs: traces[own] for own, theirs in _STATISTICS.items() if own in traces}
    groups: dict[str, Sites] = {"posterior": fit.draws, "sample_stats": statistics}
    with fit.context.for_checks().isolated(), torch.no_grad():
        if problem is None and (problem := fit.memory.problem or fit.problem):
            fit.memory.require_unchanged(problem)
        if problem is not None:
            groups = _with_log_likelihood(groups, fit, problem)
    named = {group: _renamed(values) for group, values in groups.items() if values}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(More chains|dimension to be longer)")  # as a GPU's run has
        return arviz.from_dict(**named) if arviz.__version__.startswith("0.") else arviz.from_dict(named)


def _with_log_likelihood(groups: dict[str, Sites], fit: Fit, problem: Problem) -> dict[str, Sites]:
    forward, first = pointwise(problem, first_draw(fit.draws, fit.context.device), fit.params, fit.context)
    size = sum(each.size for each in first.values())
    count = max((int(np.prod(each.shape[:2])) for each in fit.draws.values()), default=1)
    step = 1 + size * count // _MOST_LOG_LIKELIHOODS
    groups = {group: {name: each[:, ::step] for name, each in values.items()} for group, values in groups.items()}
    return groups | {"log_likelihood": log_likelihood(forward, groups["posterior"], size, fit.context) if size else {}}


def _renamed(sites: Sites) -> dict[str, np.ndarray]:
    """ArviZ keeps two names for its dimensions, and reads a slash as a path."""
    return {
        f"{name}_" if name in ("chain", "draw") else name.replace("/", "."): values for name, values in sites.items()
    }
