"""One method on one problem."""

from time import perf_counter

from pyrometer.inference.fit import Fit
from pyrometer.inference.method import Context, Method
from pyrometer.inference.problem import Problem


def run(problem: Problem, method: Method, context: Context) -> Fit:
    """Fit `problem`, leaving the user's parameter store, seed and settings as they were."""
    began = perf_counter()
    scenario = problem.scenario
    method = scenario.adapt(method) if scenario else method
    with context.isolated():
        outcome = method.run(problem, context)
        diagnostics = outcome.diagnostics
        if scenario:
            diagnostics += scenario.review(outcome.posterior)
    seconds = perf_counter() - began
    return Fit(
        outcome.posterior,
        diagnostics,
        method,
        scenario,
        problem,
        context,
        seconds,
        outcome.tier,
        outcome.reason,
    )
