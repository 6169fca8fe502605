"""What users call: turns names into objects."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, get_args

import numpy as np
import torch

from pyrometer.data.files import PathLike
from pyrometer.errors import InputError, unknown
from pyrometer.inference import comparison
from pyrometer.inference.fit import Fit
from pyrometer.inference.method import Context, Engine, Method
from pyrometer.inference.problem import Problem
from pyrometer.inference.registry import METHODS
from pyrometer.inference.runner import run
from pyrometer.inference.saving import saved_fields
from pyrometer.inference.scenario import Scenario
from pyrometer.inference.workers import Workers, mapper
from pyrometer.models import SCENARIOS, scenario_class
from pyrometer.report.text import comparison_text
from pyrometer.report.verdict import verdict_html


def _online() -> Method:
    from pyrometer.models.regression.online.method import Online  # it brings in SciPy, which other methods do without

    return Online()


ALL_METHODS = METHODS | {"online": _online}


class Comparison(comparison.Comparison):
    """Methods side by side: see `table`, `fits`, `advice` and `report`."""

    def __repr__(self) -> str:
        return comparison_text(self)

    def _repr_html_(self) -> str:
        return verdict_html(self)

    def report(self, path: PathLike) -> None:
        """Write the verdict and every picture as one HTML page, which opens offline."""
        from pyrometer.report.page import write_page  # matplotlib takes half a second to import

        write_page(self, path)


def scenario(name: str, data: Any = None, *, seed: int = 0, **options: Any) -> Problem:
    """A scenario's problem on `data`, a DataFrame or a path; with none, on data simulated by `seed`."""
    kind: Any = scenario_class(name)
    known = [field.name for field in fields(kind) if field.repr]
    for option in options.keys() - set(known):
        raise unknown(f"{name} option", option, known)
    configured = kind(**options)
    with _context(seed, "cpu", "auto", None).isolated():
        return configured.simulate(seed) if data is None else configured.encode(configured.read(data))


def fit(
    problem: Problem | str,
    method: Method | str = "auto",
    *,
    seed: int = 0,
    device: str | torch.device = "cpu",
    engine: Engine = "auto",
    progress: bool | None = None,
) -> Fit:
    """Fit `problem`, on all its rows, by one method. A scenario's name stands for its simulated problem.

    engine: "auto" for the fastest tier that works, "traced" or "plain" to go no higher, or "pyro".
    progress: whether to show bars; by default, on a terminal or in a notebook.
    """
    chosen, context = _method(method), _context(seed, device, engine, progress)
    return run(_under(_problem(problem), context), chosen, context)


def compare(
    problem: Problem | str,
    methods: Iterable[Method | str] | Mapping[str, Method | str] | None = None,
    *,
    test: Any = 0.2,
    seed: int = 0,
    seeds: Iterable[int] | None = None,
    workers: Workers = 1,
    device: str | torch.device = "cpu",
    engine: Engine = "auto",
    progress: bool | None = None,
) -> Comparison:
    """Fit `problem` by each method, and measure them against one another and on held-out rows.

    methods: names or objects, or a dict of them by label. By default normal, full_rank and nuts, unless the
        scenario has its own list.
    test: the share of rows to hold out, or a table of them, or None.
    seeds: run each method once with each of these. `seed` still decides the split.
    workers: how many processes to spread the runs over, or "ray" for a Ray cluster.

    Ctrl-C ends it early, with the rows that have finished: see `interrupted` and `unrun`.
    """
    context, whole = _context(seed, device, engine, progress), _problem(problem)
    chosen = _labelled((whole.scenario or Scenario).compared if methods is None else methods)
    with context.isolated():
        training, held = comparison.hold_out(whole, test, seed)
    training = _under(training, context)
    contexts = {"": context} if seeds is None else {f" (seed {s})": replace(context, seed=_seed(s)) for s in seeds}
    jobs = {
        label + suffix: comparison.Job(training, method, each, held)
        for label, method in chosen.items()
        for suffix, each in contexts.items()
    }
    if not jobs:
        raise InputError("There is nothing to compare: give at least one method and one seed.")
    return comparison.compared(Comparison, jobs, mapper(workers))


def load(path: PathLike, model: Callable[..., Any] | None = None, **code: Any) -> Fit:
    """Open a saved fit. Code is never saved: to predict, give a bare problem's `model` again.

    Other keywords give a scenario back the functions that were among its options, such as `energy=`.
    """
    saved = saved_fields(path, lambda name: name in SCENARIOS and scenario_class(name), code)
    return Fit(**saved, model=model)


def _problem(problem: Problem | str) -> Problem:
    if isinstance(problem, str):
        return scenario(problem)
    if not isinstance(problem, Problem):
        raise InputError(
            f"Expected a Problem or a scenario's name, not a {type(problem).__name__}. "
            "Wrap a Pyro model as Problem(model, *arguments)."
        )
    return problem


def _under(problem: Problem, context: Context) -> Problem:
    with context.isolated():
        return problem.scenario.under(problem, context) if problem.scenario else problem


def _method(method: Method | str) -> Method:
    if isinstance(method, str):
        if method not in ALL_METHODS:
            raise unknown("method", method, ALL_METHODS)
        return ALL_METHODS[method]()
    if isinstance(method, type) or not hasattr(method, "run"):
        raise InputError(f"{method!r} is not a method. Give a name, or an object such as NUTS() or SVI(guide).")
    return method


def _labelled(methods: Iterable[Method | str] | Mapping[str, Method | str]) -> dict[str, Method]:
    if isinstance(methods, Mapping):
        return {str(label): _method(method) for label, method in methods.items()}
    labelled: dict[str, Method] = {}
    for method in map(_method, [methods] if isinstance(methods, str) or not isinstance(methods, Iterable) else methods):
        repeats = sum(each.name == method.name for each in labelled.values())
        labelled[f"{method.name} {repeats + 1}" if repeats else method.name] = method
    return labelled


def _seed(seed: Any) -> int:
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise InputError(f"seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}.")
    return int(seed)


def _context(seed: int, device: str | torch.device, engine: Engine, progress: bool | None) -> Context:
    if engine not in get_args(Engine):
        raise unknown("engine", engine, get_args(Engine))
    if not re.fullmatch(r"(cpu|cuda)(:\d+)?", str(device)):
        raise unknown("device", str(device), ["cpu", "cuda"])
    place = torch.device(device)
    if place.type == "cuda" and (place.index or 0) >= torch.cuda.device_count():
        raise InputError(f'device="{device}" was asked for, but torch finds no such GPU here. Use device="cpu".')
    return Context(_seed(seed), place, engine, progress)
