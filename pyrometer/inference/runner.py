"""One method on one problem."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter

import torch

from pyrometer.errors import InputError, Unsupported
from pyrometer.inference.fit import Fit
from pyrometer.inference.method import Context, Method, Outcome, Refit, explained
from pyrometer.inference.problem import Problem
from pyrometer.inference.state.turns import long_turn
from pyrometer.inference.svi.distributed import as_first_rank
from pyrometer.inference.workflow.memory import Memory

_MIXED_DEVICES = re.compile(r"same device|is on CPU|torch\.cuda\.\w+.*should be the same|device type tensor to numpy")


def run(problem: Problem, method: Method, context: Context) -> Fit:
    """Fit `problem`, leaving the user's parameter store, seed and settings as they were."""
    with long_turn():
        method = problem.scenario.adapt(method) if problem.scenario else method
        with as_first_rank(problem, method, context) as shared:
            return _fitted(problem, method, shared)


def _fitted(problem: Problem, method: Method, context: Context) -> Fit:
    began, scenario = perf_counter(), problem.scenario
    outcome, context = _attempt(problem, method, context)
    posterior, diagnostics = outcome.posterior, outcome.diagnostics
    if scenario:
        with torch.inference_mode(False), context.isolated():
            posterior = scenario.aligned(posterior)
            diagnostics += scenario.review(posterior)
    with torch.inference_mode(False), explained(method):
        memory = Memory() if scenario else Memory.of(problem, posterior, outcome.params, context)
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
        memory=memory,
    )


def _attempt(problem: Problem, method: Method, context: Context) -> tuple[Outcome, Context]:
    """The method's outcome, and the context in which it came to one. No refit is asked for twice."""
    try:
        with torch.inference_mode(False), context.isolated(), _one_device(context), explained(method):
            # A scenario's method moves what it needs.
            return method.run(problem if problem.scenario else problem.to(context.device), context), context
    except Refit as refit:
        # Checks run on the engine even under engine="pyro", and ask in their own context.
        engine = refit.context.engine if refit.reason and context.engine != "pyro" else context.engine
        if refit.reason and engine == context.engine:
            raise Unsupported(f"{method.name} cannot be checked on this model, as {refit.reason}.") from None
        context, reason = (
            replace(context, engine=engine, absorbing=refit.context.absorbing, rotations=refit.context.rotations),
            refit.reason,
        )
    outcome, final = _attempt(problem, method, context)
    return replace(outcome, reason=reason) if reason and final.engine == context.engine else outcome, final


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
