"""Pictures of predictions against rows that the fits have not seen."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from pyrometer.errors import Unsupported
from pyrometer.report.colours import BAND, FAINT
from pyrometer.report.style import key, log_scale, panels, spaced, styled, text
from pyrometer.report.view import Source, View, view_of

_MOST_DOTS, _MOST_BARS, _MOST_PANELS = 1500, 120, 8
_GROUPS = 10


@styled
def calibration(source: Source, data: Any = None) -> Figure:
    """How often the central intervals hold the outcome, and where in its prediction each outcome fell."""
    view = _held_out(source, data)
    pits = {}
    for name, fit in view.fits.items():
        pit = fit.diagnostics.traces.get("pit") if data is None else None
        with fit.context.isolated():
            pit = view.scenario.pit(fit.posterior, view.test) if pit is None else pit
        if pit is not None and np.isfinite(pit).any():
            pits[name] = np.asarray(pit)[np.isfinite(pit)]
    if not pits:
        raise Unsupported(f"{view.scenario.name} has no outcomes to be calibrated against.")
    figure, (held, fell) = panels(2, height=3)
    levels, count = np.linspace(0, 1, 41), min(map(len, pits.values()))
    edges = np.linspace(0, 1, _GROUPS + 1)
    chance = 2 * np.sqrt(levels * (1 - levels) / count)
    held.fill_between(levels, levels - chance, levels + chance, color=BAND)
    held.plot([0, 1], [0, 1], color=FAINT, linewidth=1)
    fell.axhspan(*1 + np.array([-2, 2]) * np.sqrt((_GROUPS - 1) / count), color=BAND)
    fell.axhline(1, color=FAINT, linewidth=1)
    for name, pit in pits.items():
        inside = (np.abs(2 * pit - 1) <= levels[:, None]).mean(1)
        held.plot(levels, inside, color=view.colours[name])
        heights = np.histogram(pit.clip(0, 1), edges, density=True)[0]
        fell.plot(edges[1:] - 0.5 / _GROUPS, heights, "o-", color=view.colours[name], markersize=3.5)
    held.set(title="Share of outcomes inside the interval", xlabel="interval's level", xlim=(0, 1), ylim=(0, 1))
    fell.set(title="Outcomes, against the number expected", xlabel="quantile of the prediction", xlim=(0, 1))
    fell.set_ylim(0, max(2, fell.get_ylim()[1]))
    for axis in (held.xaxis, held.yaxis, fell.xaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return key(figure, view.coloured(pits))


@styled
def predictions(source: Source, data: Any = None) -> Figure:
    """Predicted against observed, with 90% intervals. Yes/no rows are gathered in tenths by probability."""
    view = _held_out(source, data)
    observed = np.asarray(view.scenario.outcomes(view.test), float)
    known = np.flatnonzero(np.isfinite(observed))
    if not len(known):
        raise Unsupported("None of these rows has a known outcome.")
    fits = dict(list(view.fits.items())[:_MOST_PANELS])
    figure, grid = panels(max(len(fits), 2), 4, 3.1 if len(fits) < 4 else 2.6, sharex=True, sharey=True)
    yes_no, observed = np.isin(observed[known], (0, 1)).all(), observed[known]
    wide = observed.min() > 0 and observed.max() > 3 * np.median(observed)
    for axes, (name, fit) in zip(grid, fits.items(), strict=False):
        predicted = fit.predict(view.test).iloc[known]
        wide &= bool((predicted["lower"] > 0).all())
        (_rates if yes_no else _values)(axes, predicted, observed, view.colours[name])
        axes.set(title=text(name), xlabel="predicted")
        axes.locator_params(nbins=5)
    for unused in grid[len(fits) :]:
        unused.set_visible(False)
    if wide:
        log_scale(grid[0], "x")
        log_scale(grid[0], "y")
        grid[0].locator_params(axis="x", subs=(1, 3) if observed.max() < 15 * observed.min() else (1,))
    low, high = grid[0].get_ylim()
    for axes in grid:
        axes.plot([low, high], [low, high], color=FAINT, linewidth=1, zorder=0)
    grid[0].set(xlim=(low, high), ylim=(low, high), ylabel="observed rate" if yes_no else "observed")
    return figure


def _held_out(source: Source, data: Any) -> View:
    view = view_of(source, data)
    if view.scenario is None or view.test is None:
        raise Unsupported("This picture needs a scenario, and held-out rows or a table given as data=.")
    return view


def _values(axes: Axes, predicted: pd.DataFrame, observed: np.ndarray, colour: str) -> None:
    mean, lower, upper = (predicted[column].to_numpy() for column in ("mean", "lower", "upper"))
    dots = spaced(len(mean), _MOST_DOTS)
    bars = dots[spaced(len(dots), _MOST_BARS)]
    many = len(dots) > 300
    axes.vlines(mean[bars], lower[bars], upper[bars], colour, alpha=0.16, linewidth=1)
    axes.scatter(mean[dots], observed[dots], 6 if many else 12, colour, alpha=0.7, linewidths=0, rasterized=many)


def _rates(axes: Axes, predicted: pd.DataFrame, observed: np.ndarray, colour: str) -> None:
    chance = predicted["mean"].to_numpy()
    groups = np.array_split(chance.argsort(), min(_GROUPS, len(chance)))
    mean, rate, size = np.array([(chance[rows].mean(), observed[rows].mean(), len(rows)) for rows in groups]).T
    reach = 1.645 * np.sqrt(mean * (1 - mean) / size)
    axes.vlines(mean, (mean - reach).clip(0), (mean + reach).clip(max=1), colour, alpha=0.3, linewidth=3)
    axes.plot(mean, rate, "o", color=colour, markersize=5)
