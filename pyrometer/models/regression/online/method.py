"""The method behind `update` and very long tables: the Gaussian posterior of the likelihood's running quadratic."""

from dataclasses import dataclass, replace
from time import perf_counter
from typing import ClassVar

import numpy as np
from scipy.special import softmax

from pyrometer.data.records import stored
from pyrometer.diagnostics.agreement import TOLERANCE, agreement, review_agreement
from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.errors import Unsupported
from pyrometer.inference.mcmc.nuts import NUTS
from pyrometer.inference.method import Context, Method, Outcome, identified
from pyrometer.inference.problem import Problem
from pyrometer.models.regression.moments import Moments
from pyrometer.models.regression.online.expansion import Remainder
from pyrometer.models.regression.online.quadratic import GaussianPosterior
from pyrometer.models.regression.terms.formula import Effect, slices

_SAMPLED_CELLS = 1_000_000  # rows times weights, up to which NUTS takes seconds
_DRAW_NOISE = 0.03  # in sds: two standard errors of a mean of the 4,000 draws that users read
_REFERENCE = NUTS(ess=2000, max_draws=2000)
_GRID = np.sinh(np.linspace(-6, 6, 161)) / 30  # about the log scale: fine where a sharp posterior lies, and long
_AFRESH = "Fit all the rows afresh, with nuts if they are few."


@stored("online")
@dataclass(frozen=True)
class Online(Method):
    """The rows in batches, each added to a Gaussian by Newton's method (Opper 1998), as the table is encoded.

    It is close to exact where rows far outnumber weights. It breaks where the posterior is far from Gaussian, as
    for a level whose few rows are all no. It passes if its estimated errors are within a guide's limits, or
    failing that, on a small table, if it agrees with NUTS.
    """

    name: ClassVar[str] = "online"

    def run(self, problem: Problem, context: Context) -> Outcome:
        if not (filtered := getattr(problem.scenario, "filtered", None)):
            raise Unsupported("online serves only house_prices, ctr and credit_risk. Use auto or nuts.")
        outcome = filtered()
        small = problem.model is not too_long and len(problem.data) * len(outcome.posterior.mean) <= _SAMPLED_CELLS
        unchecked = "unchecked" in outcome.diagnostics.codes
        return _against_nuts(outcome, problem, context) if small and unchecked else outcome


def _against_nuts(outcome: Outcome, problem: Problem, context: Context) -> Outcome:
    began, reference = perf_counter(), _REFERENCE.run(problem, context.for_checks())
    found = outcome.diagnostics
    if reference.diagnostics.ok:
        own, other = (identified(problem, each.posterior.draws()) for each in (outcome, reference))
        table = agreement(own, other)
        compared = review_agreement(table, "a NUTS run", TOLERANCE, np.inf, "online")
        found = replace(found.without("unchecked"), figures={}) + compared
    return replace(outcome, diagnostics=found, check_seconds=perf_counter() - began)


def judged(posterior: GaussianPosterior, remainder: Remainder | None) -> Outcome:
    """The posterior's moments, held to a guide's limits by the sum of their estimated errors."""
    moments, quadratic, noisy = Moments.of_gaussian(posterior), posterior.quadratic, posterior.model.noisy
    if quadratic.apart:
        problem = (
            f"There are too many levels in {', '.join(quadratic.apart)} to track jointly, so the sds of "
            "weights and scales may be too small. Predictions are little affected: see evaluate on new rows. "
            "To read the weights, fit a sample of the levels with nuts."
        )
        return Outcome(moments, check(False, "too_many_levels", problem))
    if remainder is None:
        problem = (
            "This Gaussian could not be checked: its first rows were too far from Gaussian to gauge, or it builds on "
            f"a fit that an older pyrometer saved. {_AFRESH}"
        )
        return Outcome(moments, check(False, "unchecked", problem))
    if noisy:  # the leading terms of sigma's own posterior against its lognormal, and of Student's t
        prior_gradient = (quadratic.noise / posterior.priors["sigma"][1].item()) ** 2  # a HalfNormal's, in log sigma
        mean_error = np.append(np.zeros_like(moments.mean), max(2, prior_gradient) / np.sqrt(2 * quadratic.rows))
        sd_error = np.full_like(mean_error, (2 + prior_gradient) / quadratic.rows)
    else:
        mean_error, sd_error = (np.append(each, 0) for each in remainder.errors(posterior))
    scales, shape_error = dict(moments.scales), 0.0
    for effect in (effect for effect in posterior.model.formula.effects if effect.sampled):
        scales[f"{effect.name}.scale"], distance, errors = _marginal(posterior, effect)
        shape_error = max(shape_error, distance)
        mean_error[:-1] += errors[0]
        sd_error[:-1] += errors[1]
    worst = float(np.append(mean_error, shape_error).max()) + _DRAW_NOISE, float(sd_error.max())
    problem = (
        f"This Gaussian could not be shown to be right: its means may be off by {worst[0]:.2f} sd and its sds by "
        f"{worst[1]:.0%}, where the limits are {TOLERANCE} sd and {TOLERANCE:.0%}. Some terms have too few rows"
        f"{'' if noisy else ' of each outcome, or the rows have drifted'}. {_AFRESH}"
    )
    found = Diagnostics(figures={"mean_error_estimate": worst[0], "sd_error_estimate": worst[1]})
    return Outcome(replace(moments, scales=scales), found + check(np.max(worst) <= TOLERANCE, "unchecked", problem))


def _marginal(posterior: GaussianPosterior, effect: Effect) -> tuple[tuple[float, float], float, np.ndarray]:
    """By quadrature over a scale: its lognormal, that one's Wasserstein error, and the weights' mean and sd errors.

    Adding λ to the prior precision of a standardised block with posterior covariance U diag(s) U' and mean U a
    multiplies the marginal likelihood by Π (1 + λ s)^(-1/2) exp(-λ a² / 2 (1 + λ s)), besides the prior's normaliser.
    """
    (mean, covariance), (prior_mean, prior_sd) = posterior.dense, posterior.priors[effect.site]
    block, scale = slices(posterior.quadratic.joint)[effect.site], posterior.quadratic.scales[effect.name]
    centre, sd = posterior.model.scale_priors[effect.name]
    spectrum, axes = np.linalg.eigh(covariance[block, block] / np.outer(prior_sd, prior_sd))
    axes, grid = axes / prior_sd[:, None], _GRID * min(sd, 1.0)
    along, added = (mean[block] - prior_mean) @ axes, np.expm1(-2 * grid)[:, None]
    stretch = (1 + added * spectrum).clip(1e-12)
    gain, values = added / stretch, scale * np.exp(grid)
    log_density = -len(along) * grid - (np.log(stretch).sum(1) + gain @ along**2) / 2
    share = softmax(log_density - np.square((np.log(values) - centre) / sd) / 2 + np.log(np.gradient(grid)))
    reach = covariance[:, block] @ axes
    moves, variance = (gain * along) @ reach.T, np.diag(covariance)
    shift = share @ moves
    mixed = variance - np.square(reach) @ (share @ gain) + share @ np.square(moves - shift)
    average = share @ values
    spread = max(np.sqrt(share @ np.square(values - average)), 1e-9 * average)
    log_sd = float(np.sqrt(np.log1p((spread / average) ** 2)))
    log_mean = float(np.log(average) - log_sd**2 / 2)
    fitted = softmax(-np.square((np.log(values) - log_mean) / log_sd) / 2 + np.log(np.gradient(grid)))
    distance = float(np.abs(np.cumsum(share - fitted))[:-1] @ np.diff(values) / spread)
    return (log_mean, log_sd), distance, np.abs([shift / np.sqrt(mixed), np.sqrt(variance / mixed) - 1])


def too_long(rows: int) -> None:
    """Stands in for the model of a table that is never in memory at once."""
    raise Unsupported(
        f"This table of {rows:,} rows is read in batches, which only online (the default) does. "
        "For any other method give a sample of it."
    )
