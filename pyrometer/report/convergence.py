"""Pictures of how each method ran: a guide's ELBO, and a sampler's chains."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyrometer.errors import Unsupported
from pyrometer.inference.mcmc.sampler import Sampler
from pyrometer.report.colours import FAINT
from pyrometer.report.style import key, panels, spaced, styled, text
from pyrometer.report.view import Source, foremost, view_of

_SCALARS, _CHAINS, _SAMPLERS = 3, 4, 6  # the most of each that are drawn
_CLIMB_DENSITY = ("map", "laplace")  # their history is of the log density, which is no ELBO
_FEWEST_DRAWS = 8
_RANK_BINS, _LAGS, _POINTS = 16, 30, 300


@styled
def elbo(source: Source) -> Figure:
    """Each guide's ELBO by step, as a running median. The axis leaves out the first steep climb."""
    view = view_of(source)
    histories = {
        name: pd.Series(fit.diagnostics.traces["elbo"]).where(np.isfinite)
        for name, fit in view.fits.items()
        if np.isfinite(fit.diagnostics.traces.get("elbo", [])).any() and fit.method.name not in _CLIMB_DENSITY
    }
    if not histories:
        raise Unsupported("elbo needs a guide that was trained.")
    figure, (axes,) = panels(1, height=2.6)
    lows, highs = [], []
    for name, history in histories.items():
        smooth = history.rolling(1 + len(history) // 20, min_periods=1, center=True).median()
        steps = spaced(len(history), _POINTS)
        axes.plot(steps + 1, history[steps].to_numpy(), color=view.colours[name], alpha=0.2, linewidth=0.7)
        axes.plot(steps + 1, smooth[steps].to_numpy(), color=view.colours[name], zorder=3)
        noise = np.nan_to_num(history[len(history) // 2 :].diff().abs().median())
        lows.append(smooth.quantile(0.15) - noise)
        highs.append(smooth.max() + noise)
    margin = max(0.25 * (max(highs) - min(lows)), 0.2, 1e-9 * abs(min(lows)))
    axes.set(xlabel="step", ylabel="ELBO", xlim=0, ylim=(min(lows) - margin, max(highs) + margin))
    axes.grid(axis="y")
    return key(figure, view.coloured(histories))


@styled
def traces(source: Source) -> Figure:
    """The draws in order, of each sampler's slowest scalars, in the chains that lie furthest apart."""

    def draw(axes: Axes, chains: np.ndarray, colour: str) -> None:
        steps = spaced(chains.shape[1], _POINTS)
        for chain, alpha in zip(_apart(chains), (0.9, 0.6, 0.4, 0.25), strict=False):
            axes.plot(steps, chains[chain, steps], color=colour, alpha=alpha, linewidth=0.6)
        axes.margins(x=0)

    return _by_sampler(source, draw, "draw")


@styled
def ranks(source: Source) -> Figure:
    """Each chain's ranks among all the draws, level where the chains agree (Vehtari et al. 2021)."""

    def draw(axes: Axes, chains: np.ndarray, colour: str) -> None:
        ties = np.random.default_rng(0).random(chains.size)
        shares = np.lexsort((ties, chains.ravel())).argsort().reshape(chains.shape) / chains.size
        shown, edges = _apart(chains), np.linspace(0, 1, _RANK_BINS + 1)
        heights = np.array([np.histogram(shares[chain], edges, density=True)[0] for chain in shown])
        top = max(2, 1.1 * heights.max())
        for row, height in enumerate(heights):
            axes.stairs(row + height / top, edges, baseline=row, fill=True, color=colour, alpha=0.55)
            axes.axhline(row + 1 / top, color=colour, linewidth=0.7)
        axes.set_yticks(np.arange(len(shown)) + 1 / top, [f"chain {chain}" for chain in shown])
        axes.set(xlim=(0, 1), ylim=(0, len(shown)))

    return _by_sampler(source, draw, "rank")


@styled
def autocorrelation(source: Source) -> Figure:
    """The correlation between draws so many steps apart, averaged over the chains that moved."""

    def draw(axes: Axes, chains: np.ndarray, colour: str) -> None:
        by_lag = np.ma.masked_invalid(array_stats.autocorr(chains)).mean(0).filled(1)[: _LAGS + 1]
        axes.vlines(np.arange(len(by_lag)), 0, by_lag, colour, linewidth=3)
        axes.axhline(0, color=FAINT, linewidth=0.8)
        axes.set_ylim(min(-0.1, by_lag.min() - 0.05), 1.02)

    return _by_sampler(source, draw, "lag")


def _by_sampler(source: Source, draw: Callable[[Axes, np.ndarray, str], None], across: str) -> Figure:
    """A row of panels for each sampler."""
    view = view_of(source)
    slowest = {
        name: foremost({site: _slowness(values) for site, values in view.sites[name].items()}, _SCALARS)
        for name, fit in view.fits.items()
        if isinstance(fit.method, Sampler)
    }
    slowest = dict([(name, scalars) for name, scalars in slowest.items() if scalars][:_SAMPLERS])
    if not slowest:
        raise Unsupported("This picture needs a sampler whose chains have moved, such as nuts.")
    columns = min(map(len, slowest.values()))
    figure, grid = panels(len(slowest) * columns, columns, 1.9)
    cells = [(name, scalar) for name, scalars in slowest.items() for scalar in scalars[:columns]]
    for axes, (name, scalar) in zip(grid, cells, strict=True):
        draw(axes, scalar.of(view.sites[name]), view.colours[name])
        axes.locator_params(axis="x", nbins=5)
        axes.set_title(text(scalar.label(view.sites[name])))
    for axes in grid[-columns:]:
        axes.set_xlabel(across)
    return key(figure, view.coloured(slowest))


def _slowness(values: np.ndarray) -> np.ndarray:
    """The share of each scalar's variance that lies between quarters of chains. NaN if it never moves."""
    chains, quarter = len(values), values.shape[1] // 4
    if values.shape[1] < _FEWEST_DRAWS or not values.size:
        return np.zeros(0)
    parts = values[:, : 4 * quarter].reshape(4 * chains, quarter, -1)
    moved = (parts != parts[:1, :1]).any((0, 1))
    return np.where(moved, parts.mean(1, float).var(0) / parts.var((0, 1), float), np.nan)


def _apart(chains: np.ndarray) -> np.ndarray:
    """The chains with the lowest and highest means, and some between."""
    return np.sort(chains.mean(1).argsort()[spaced(len(chains), _CHAINS)])
