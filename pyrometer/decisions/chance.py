"""How likely it is that a rate clears a bar."""

from pyrometer.errors import InputError, Unsupported
from pyrometer.inference.fit import Fit
from pyrometer.models.retention.scenario import Retention


def chance_above(fit: Fit, threshold: float, cohort: object = None) -> float:
    """The probability that a `retention` fit's overall rate, or one cohort's, is above `threshold`."""
    if not isinstance(fit.scenario, Retention):
        raise Unsupported("chance_above needs a fit of retention. For any other, use (fit.draws[site] > x).mean().")
    if not 0 <= threshold <= 1:
        raise InputError(f"threshold is a rate from 0 to 1, such as 0.35, not {threshold!r}.")
    return fit.scenario.chance_above(fit.posterior, threshold, cohort)
