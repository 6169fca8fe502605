"""The method behind `update` and very long tables: the Gaussian posterior of the rows' running evidence."""

from dataclasses import dataclass, replace
from time import perf_counter
from typing import Protocol, runtime_checkable

import numpy as np

from pyrometer.data.records import stored
from pyrometer.diagnostics.agreement import TOLERANCE, agreement, review_agreement
from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.errors import Unsupported
from pyrometer.inference.method import Context, Method, Outcome, identified
from pyrometer.inference.nuts import NUTS
from pyrometer.inference.problem import Problem
from pyrometer.models.regression.belief import Belief
from pyrometer.models.regression.evidence import Prior
from pyrometer.models.regression.remainder import Remainder
from pyrometer.models.regression.scales import marginal

_SAMPLED_CELLS = 1_000_000  # rows times weights, up to which NUTS takes seconds
_DRAW_NOISE = 0.03  # in sds: two standard errors of a mean of the 4,000 draws that users read
_REFERENCE = NUTS(ess=2000, max_draws=2000)


@runtime_checkable
class Filtered(Protocol):
    def filtered(self) -> Outcome: ...


@stored("online")
@dataclass(frozen=True)
class Online(Method):
    """The rows in batches, each folded into a Gaussian by Newton's method, as the table is encoded.

    It is close to exact where rows far outnumber weights. It breaks where the posterior is far from Gaussian, as
    for a level whose few rows are all no. It passes if its estimated errors are within a guide's limits, or
    failing that, on a small table, if it agrees with NUTS.
    """

    @property
    def name(self) -> str:
        return "online"

    def run(self, problem: Problem, context: Context) -> Outcome:
        if not isinstance(problem.scenario, Filtered):
            raise Unsupported("online serves only house_prices, ctr and credit_risk. Use auto or nuts.")
        outcome = problem.scenario.filtered()
        assert isinstance(outcome.posterior, Belief)
        small = problem.model is not too_long and len(problem.data) * len(outcome.posterior.mean) <= _SAMPLED_CELLS
        return (
            _against_nuts(outcome, problem, context) if small and "unchecked" in outcome.diagnostics.codes else outcome
        )


def _against_nuts(outcome: Outcome, problem: Problem, context: Context) -> Outcome:
    began, reference = perf_counter(), _REFERENCE.run(problem, context.for_checks())
    found = outcome.diagnostics
    if reference.diagnostics.ok:
        own, other = (identified(problem, each.posterior.draws()) for each in (outcome, reference))
        table = agreement(own, other)
        compared = review_agreement(table, "a NUTS run", TOLERANCE, np.inf, "online")
        found = replace(found.without("unchecked"), figures={}) + compared
    return replace(outcome, diagnostics=found, check_seconds=perf_counter() - began)


def gaussian(prior: Prior, remainder: Remainder | None, noisy: bool) -> Outcome:
    """The evidence's posterior, held to a guide's limits by the sum of its estimated errors."""
    belief, evidence = Belief.from_evidence(prior, noisy), prior.evidence
    if evidence.apart:
        problem = (
            f"There are too many levels in {', '.join(evidence.apart)} to track jointly, so the sds of "
            "weights and scales may be too small. Predictions are little affected: see evaluate on new rows. "
            "To read the weights, fit a sample of the levels with nuts."
        )
        return Outcome(belief, check(False, "too_many_levels", problem))
    if remainder is None:
        problem = (
            "This Gaussian could not be checked: its first rows were too far from Gaussian to gauge, or it builds on "
            "a fit that an older pyrometer saved. Fit all the rows afresh, with nuts if they are few."
        )
        return Outcome(belief, check(False, "unchecked", problem))
    mean, covariance = belief.mean, belief.covariance
    if noisy:  # the leading terms of sigma's own posterior against its lognormal, and of Student's t
        pull = (evidence.noise / prior.layout.unit) ** 2
        mean_error = np.append(np.zeros_like(mean), max(2, pull) / np.sqrt(2 * evidence.rows))
        sd_error = np.full_like(mean_error, (2 + pull) / evidence.rows)
    else:
        mean_error, sd_error = (np.append(each, 0) for each in remainder.errors(prior, mean, covariance))
    scales, shape_error = dict(belief.scales), 0.0
    for effect in (effect for effect in prior.layout.effects if effect.sampled):
        found = marginal(prior, effect, mean, covariance)
        scales[f"{effect.name}.scale"], shape_error = found.log_scale, max(shape_error, found.shape_error)
        mean_error[:-1] += found.mean_error
        sd_error[:-1] += found.sd_error
    worst = float(np.append(mean_error, shape_error).max()) + _DRAW_NOISE, float(sd_error.max())
    cause = "rows" if noisy else "rows of each outcome, or the rows have drifted"
    return Outcome(
        replace(belief, scales=scales),
        Diagnostics(figures={"mean_error_estimate": worst[0], "sd_error_estimate": worst[1]})
        + check(
            worst[0] <= TOLERANCE and worst[1] <= TOLERANCE,
            "unchecked",
            f"This Gaussian could not be shown to be right: its means may be off by {worst[0]:.2f} sd and its sds by "
            f"{worst[1]:.0%}, where the limits are {TOLERANCE} sd and {TOLERANCE:.0%}. Some terms have too few "
            f"{cause}. Fit all the rows afresh, with nuts if they are few.",
        ),
    )


def too_long(rows: int) -> None:
    """Stands in for the model of a table that is never in memory at once."""
    raise Unsupported(
        f"This table of {rows:,} rows is read in batches, which only online (the default) does. "
        "For any other method give a sample of it."
    )
