"""One method on one problem."""

from time import perf_counter

import torch

from pyrometer.inference.fit import Fit
from pyrometer.inference.method import Context, Method
from pyrometer.inference.predictive import review_ranges
from pyrometer.inference.problem import Problem


def run(problem: Problem, method: Method, context: Context) -> Fit:
    """Fit `problem`, leaving the user's parameter store, seed and settings as they were."""
    began = perf_counter()
    scenario = problem.scenario
    method = scenario.adapt(method) if scenario else method
    with torch.inference_mode(False), context.isolated():
        outcome = method.run(problem, context)
        posterior, diagnostics = outcome.posterior, outcome.diagnostics
        if scenario:
            posterior = scenario.aligned(posterior)
            diagnostics += scenario.review(posterior)
        elif diagnostics.ok and outcome.tier != "direct" and context.device.type == "cpu":
            diagnostics += review_ranges(problem, posterior.draws(), outcome.params)
    return Fit(
        posterior,
        diagnostics,
        outcome.method or method,
        scenario,
        problem,
        context,
        seconds=perf_counter() - began,
        check_seconds=outcome.check_seconds,
        tier=outcome.tier,
        reason=outcome.reason,
        params=outcome.params,
        model=problem.model,
    )
