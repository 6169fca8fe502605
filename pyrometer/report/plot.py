"""`pyrometer.plot`: each picture of the report as a matplotlib `Figure`, of a `Comparison` or a `Fit`.

The figures are unknown to pyplot, and rcParams are left as they were. A picture that does not apply raises
`Unsupported`, and says what it needs.
"""

from typing import Any

from matplotlib.figure import Figure

from pyrometer.errors import Unsupported
from pyrometer.report.convergence import autocorrelation, elbo, ranks, traces
from pyrometer.report.pictures import PICTURES
from pyrometer.report.pictures.regression import effects, triage
from pyrometer.report.posteriors import cost, posteriors, sd_ratios
from pyrometer.report.predictions import calibration, predictions
from pyrometer.report.view import Source, view_of

__all__ = [
    "autocorrelation",
    "calibration",
    "cost",
    "effects",
    "elbo",
    "posteriors",
    "predictions",
    "ranks",
    "scenario",
    "sd_ratios",
    "traces",
    "triage",
]


def scenario(source: Source, **options: Any) -> Figure:
    """The scenario's own picture, such as its effect curves or its likeliest faults."""
    own = view_of(source).scenario
    if own is None or own.name not in PICTURES:
        raise Unsupported("Only the named scenarios have a picture of their own. See plot.posteriors.")
    return next(iter(PICTURES[own.name].values()))(source, **options)
