"""One method on one problem."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch

from pyrometer.errors import InputError
from pyrometer.inference.fit import Fit
from pyrometer.inference.method import Context, Method
from pyrometer.inference.problem import Problem
from pyrometer.inference.ranges import review_ranges

_MIXED_DEVICES = re.compile(r"same device|is on CPU|torch\.cuda\.\w+.*should be the same|device type tensor to numpy")


def run(problem: Problem, method: Method, context: Context) -> Fit:
    """Fit `problem`, leaving the user's parameter store, seed and settings as they were."""
    began = perf_counter()
    scenario = problem.scenario
    method = scenario.adapt(method) if scenario else method
    with torch.inference_mode(False), context.isolated(), _one_device(context):
        moved = problem if scenario else problem.to(context.device)  # a scenario's method moves what it needs
        outcome = method.run(moved, context)
        posterior, diagnostics = outcome.posterior, outcome.diagnostics
        if scenario:
            posterior = scenario.aligned(posterior)
            diagnostics += scenario.review(posterior)
        elif diagnostics.ok and outcome.tier != "direct":
            diagnostics += review_ranges(moved, posterior.draws(), outcome.params)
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


@contextmanager
def _one_device(context: Context) -> Iterator[None]:
    """Explains torch's complaints of mixed devices, which have no type of their own."""
    try:
        yield
    except (RuntimeError, TypeError, InputError) as error:
        if not _MIXED_DEVICES.search(f"{error} {error.__cause__}"):
            raise
        raise InputError(
            f'With device="{context.device}", the model or its guide mixes tensors on the CPU and on the GPU. '
            "Those held in a closure or a global, or made by NumPy, cannot be moved for it: pass them as arguments, "
            f"as in Problem(model, x, y). Torch said: {error.__cause__ or error}"
        ) from error
