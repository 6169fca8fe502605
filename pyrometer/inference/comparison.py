"""Several methods on one problem, side by side."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from pyrometer.diagnostics.agreement import DISAGREEMENTS, TOLERANCE, agreement, review_agreement
from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.diagnostics.holdout import review_against_baseline, review_calibration
from pyrometer.errors import InputError, Unsupported
from pyrometer.inference.fit import Fit
from pyrometer.inference.method import Context, Method, identified
from pyrometer.inference.problem import Problem
from pyrometer.inference.runner import run
from pyrometer.inference.scenario import Baseline
from pyrometer.inference.target.density import space_of

_REFERENCES = ("exact", "nuts", "gibbs", "metropolis")  # methods that are right in the limit, best first
FIGURES = [
    "seconds",
    "check_seconds",
    "elbo",
    "k_hat",
    "r_hat",
    "ess",
    "mean_error",
    "sd_ratio_min",
    "sd_ratio_max",
    "distance",
]


class Job(NamedTuple):
    problem: Problem
    method: Method
    context: Context
    test: Any


class Trial(NamedTuple):
    """A job's fit with its held-out scores and calibration, or the error that it ended in."""

    fit: Fit | None = None
    scores: pd.Series | None = None
    calibration: Diagnostics = Diagnostics()
    error: Exception | None = None
    is_stopped: bool = False  # by Ctrl-C, before it had a fit

    @property
    def interrupted(self) -> bool:
        return self.is_stopped or bool(self.fit and "interrupted" in self.fit.diagnostics.codes)


STOPPED = Trial(is_stopped=True)


def attempt(job: Job) -> Trial:
    try:
        fit, scenario = run(job.problem, job.method, job.context), job.problem.scenario
        if scenario is None or job.test is None:
            return Trial(fit)
        with job.context.isolated():
            scores, pit = scenario.score(fit.posterior, job.test), scenario.pit(fit.posterior, job.test)
        return Trial(fit, scores, Diagnostics() if pit is None else review_calibration(pit))
    except KeyboardInterrupt:
        return STOPPED
    except Exception as error:  # one method's failure is a row, and the others still run
        return Trial(error=error)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """`table` has a row for each method and one for the baseline, and `fits` each fit that finished.

    `reference` names the fit that the others are measured against, if a sampler passed its own checks, and
    `agreements` holds those measures scalar by scalar. `test` is the held-out data. `unrun` names the methods that
    Ctrl-C left without a fit.
    """

    table: pd.DataFrame
    fits: dict[str, Fit]
    problem: Problem
    test: Any
    reference: str | None
    agreements: dict[str, pd.DataFrame]
    unrun: tuple[str, ...] = ()

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C stopped it."""
        return bool(self.unrun) or any("interrupted" in fit.diagnostics.codes for fit in self.fits.values())

    @property
    def best(self) -> str | None:
        """The cheapest method that passed every check; of those that the clock cannot tell apart, the first listed."""
        passed = {name: self.table.seconds[name] for name, fit in self.fits.items() if fit.diagnostics.ok}
        return next((name for name, seconds in passed.items() if seconds <= 2 * min(passed.values()) + 1), None)

    @property
    def advice(self) -> str:
        if self.best is None:
            return "No method passed its checks. See the verdicts before using any."
        others = [name for name, fit in self.fits.items() if fit.diagnostics.ok and name != self.best]
        also = (
            f" It is the cheapest of those that passed, give or take the clock, ahead of {', '.join(others)}."
            if others
            else ""
        )
        return f"Trust {self.best}.{also}"

    def distances(self) -> pd.DataFrame:
        """Each site's greatest distance from the reference, a column for each method."""
        return pd.DataFrame({name: table.groupby("site").distance.max() for name, table in self.agreements.items()})


def hold_out(problem: Problem, test: Any, seed: int) -> tuple[Problem, Any]:
    """The problem on its training rows alone, and the test rows. `test` is a share, a table, or None."""
    scenario, is_share = problem.scenario, isinstance(test, int | float | np.number)
    if is_share and not 0 <= test < 1:
        raise InputError(f"test must be a table, or a share from 0 up to 1 such as 0.2, not {test!r}.")
    if test is None or (is_share and (not test or scenario is None)):
        return problem, None
    if scenario is None:
        raise InputError("A test table needs a scenario to score it, and this is a bare Problem.")
    if not is_share:
        return problem, scenario.read(test)
    parts = scenario.split(problem.data, float(test), seed)
    return (problem, None) if parts is None else (scenario.encode(parts[0]), parts[1])


C = TypeVar("C", bound=Comparison)


def compared(kind: type[C], jobs: Mapping[str, Job], mapper: Callable[[Sequence[Job]], Iterable[Trial]]) -> C:
    """A `kind` of comparison of these jobs, which share a problem and test rows. `mapper` runs them."""
    trials = dict(zip(jobs, mapper(list(jobs.values())), strict=True))
    errors = [trial.error for trial in trials.values() if isinstance(trial.error, InputError)]
    if len(errors) == len(trials) and not isinstance(errors[0], Unsupported):
        raise errors[0]  # the fault is the problem's, not a method's
    problem, _, context, test = next(iter(jobs.values()))
    began, baseline = perf_counter(), None
    if problem.scenario and test is not None and not any(trial.interrupted for trial in trials.values()):
        with context.isolated():
            baseline = problem.scenario.baseline(problem.data, test)
    baseline_seconds = perf_counter() - began
    fits = _on_equal_terms({name: trial.fit for name, trial in trials.items() if trial.fit}, problem, context)
    sound = [
        name for kind in _REFERENCES for name, fit in fits.items() if fit.method.name == kind and fit.diagnostics.ok
    ]
    reference = sound[0] if sound else None
    agreements = _agreements(problem, fits, reference)
    rows: dict[str, dict[str, Any]] = {}
    for name, trial in trials.items():
        if trial.is_stopped:
            rows[name] = {"ok": False, "verdict": "not run: Ctrl-C stopped the comparison."}
            continue
        if name not in fits:
            cause = (
                trial.error if isinstance(trial.error, InputError) else f"{type(trial.error).__name__}: {trial.error}"
            )
            rows[name] = {"ok": False, "verdict": f"failed: {cause}"}
            continue
        fits[name] = _reviewed(fits[name], trial, baseline, agreements.get(name), fits.get(reference or ""), test)
        rows[name] = _row(fits[name], trial.scores, agreements.get(name), is_reference=name == reference)
    if baseline:
        verdict = "baseline: a point estimate, with no posterior"
        rows[baseline.name] = {"seconds": baseline_seconds, **baseline.scores, "ok": False, "verdict": verdict}
    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="method"))
    table = table.reindex(columns=[*FIGURES, *score_columns(table), "ran", "ok", "verdict"])
    return kind(table, fits, problem, test, reference, agreements, tuple(n for n in trials if trials[n].is_stopped))


def score_columns(table: pd.DataFrame) -> list[str]:
    """The scenario's own columns of a comparison's table, the headline one first."""
    return [column for column in table if column not in ("ran", *FIGURES, "ok", "verdict")]


def _on_equal_terms(fits: dict[str, Fit], problem: Problem, context: Context) -> dict[str, Fit]:
    """Beside a guide that learned the model's `pyro.param`s, a sampler that held them has fitted another model."""
    if problem.scenario or not any(fit.params for fit in fits.values()):
        return fits
    with context.isolated():
        names = sorted(space_of(problem, context).prototype.params)
    held = check(
        not names,
        "params_held",
        f"It held {', '.join(names[:5])} at the initial values, which the guides learned. "
        "To sample them, give them priors.",
    )
    return {name: fit if fit.params else replace(fit, diagnostics=fit.diagnostics + held) for name, fit in fits.items()}


def _agreements(problem: Problem, fits: Mapping[str, Fit], reference: str | None) -> dict[str, pd.DataFrame]:
    if reference is None or len(fits) < 2:
        return {}
    truth = identified(problem, fits[reference].draws)
    return {name: agreement(identified(problem, fit.draws), truth) for name, fit in fits.items() if name != reference}


def _reviewed(
    fit: Fit, trial: Trial, baseline: Baseline | None, table: pd.DataFrame | None, reference: Fit | None, test: Any
) -> Fit:
    """The fit, with what the reference and the held-out rows show added to its diagnostics."""
    found = fit.diagnostics
    if table is not None and reference is not None and fit.method.name != "map":
        ess = reference.diagnostics.figures.get("ess_bulk", 4000)
        tolerance = getattr(fit.method, "tolerance", TOLERANCE)
        measured = review_agreement(table, reference.method.name, tolerance, ess, fit.method.name)
        # A full run says what a guide's short one said, more exactly, and it settles what could not be checked.
        found = found.without(*DISAGREEMENTS, "unchecked") + measured
    found += trial.calibration
    if baseline and trial.scores is not None:
        found += review_against_baseline(trial.scores, baseline.scores, baseline.name, len(test))
    return replace(fit, diagnostics=found)


def _row(fit: Fit, scores: pd.Series | None, table: pd.DataFrame | None, is_reference: bool) -> dict[str, Any]:
    figures = fit.diagnostics.figures
    row: dict[str, Any] = {"seconds": fit.seconds - fit.check_seconds, "check_seconds": fit.check_seconds}
    row |= {name: figures[name] for name in ("elbo", "k_hat", "r_hat") if name in figures}
    if "ess_bulk" in figures:
        row["ess"] = min(figures["ess_bulk"], figures["ess_tail"])
    if table is not None and len(table):
        row |= {"mean_error": table.mean_error.max(), "distance": table.distance.max()}
        row |= {"sd_ratio_min": table.sd_ratio.min(), "sd_ratio_max": table.sd_ratio.max()}
    if is_reference:
        row |= {"mean_error": 0.0, "distance": 0.0, "sd_ratio_min": 1.0, "sd_ratio_max": 1.0}
    passed = "ok: the reference" if is_reference else "ok: agrees with the reference" if table is not None else "ok"
    verdict = passed if fit.diagnostics.ok else "do not trust: " + " ".join(fit.diagnostics.problems)
    return (
        row | ({} if scores is None else dict(scores)) | {"ran": fit.ran, "ok": fit.diagnostics.ok, "verdict": verdict}
    )
