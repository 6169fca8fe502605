"""Pictures of how the methods' posteriors differ, and of what each one cost."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter1d

from pyrometer.diagnostics.agreement import TOLERANCE
from pyrometer.diagnostics.holdout import HIGHER_IS_BETTER
from pyrometer.errors import Unsupported, unknown
from pyrometer.report.colours import BAND, MUTED
from pyrometer.report.style import key, log_scale, offsets, panels, rows, spaced, styled, text
from pyrometer.report.verdict import headline_score
from pyrometer.report.view import Source, View, foremost, is_point, view_of

_BINS = 200
_MOST_SITES = 14
_MOST_DOTS = 120  # for one method and site


@styled
def posteriors(source: Source, sites: Iterable[str] | None = None, most: int = 9) -> Figure:
    """Each method's marginal posteriors, overlaid, of the `most` scalars on which they differ most."""
    view = view_of(source)
    wanted = list(view.moments if sites is None else [sites] if isinstance(sites, str) else sites)
    for site in set(wanted) - view.moments.keys():
        raise unknown("site", site, view.moments)
    chosen = foremost({site: _discord(view, site) for site in wanted}, most)
    if not chosen:
        raise Unsupported("No quantity varies, so there is no posterior to draw.")
    few = len(chosen) <= 4
    figure, grid = panels(len(chosen), 2 if few else 3 if len(chosen) < 10 else 4, 2.6 if few else 1.8)
    for axes, scalar in zip(grid, chosen, strict=True):
        draws = {name: scalar.of(view.sites[name]).ravel() for name in view.moments[scalar.site]}
        if view.is_discrete(scalar.site):
            _shares(axes, draws, view, scalar.site)
        else:
            densities(axes, draws, view)
        axes.set_title(text(scalar.label(view.sites[view.lead]), 28))
    return key(figure, view.colours)


def _discord(view: View, site: str) -> np.ndarray:
    """For each scalar, the worst method's error in mean and log sd. NaN where no method's draws vary."""
    moments = np.stack([each for name, each in view.moments[site].items() if not is_point(view.fits[name])]
                       or list(view.moments[site].values()))  # fmt: skip
    mean, sd = view.moments[site][view.lead]
    errors = np.abs(moments[:, 0] - mean) / sd + np.abs(np.log(moments[:, 1] / sd))
    varies = (moments[:, 1] > 1e-12 * np.abs(mean)).any(0) | is_point(view.fits[view.lead])
    overflows = ~np.isfinite(moments).all((0, 1))
    return np.select([overflows, varies], [np.inf, np.nan_to_num(errors).max(0)], np.nan)


def densities(axes: Axes, draws: Mapping[str, np.ndarray], view: View, shaded: bool = True) -> None:
    """Smoothed histograms, over the range of the lead's draws and as much of the others' as is near it."""
    finite = {name: each[np.isfinite(each)] for name, each in draws.items() if np.isfinite(each).any()}
    spans = {name: np.quantile(each, [0.004, 0.996]) for name, each in finite.items()}
    low, high = spans.get(view.lead, (0, 0))
    reach, ends = 3 * (high - low) or np.inf, np.array([(low, high), *spans.values()])
    low, high = max(ends.min(), low - reach), min(ends.max(), high + reach)
    margin = max(0.08 * (high - low), 1e-9 * abs(low)) if high > low else abs(low) / 10 or 1
    edges = np.linspace(low - margin, high + margin, _BINS + 1)
    step, peaks = edges[1] - edges[0], {}
    for name, values in finite.items():
        colour, (least, most) = view.colours[name], spans[name]
        if most - least < step:
            axes.axvline(np.median(values), color=colour, linestyle=(0, (3, 2)))
            continue
        # Silverman's rule, from the densest third of the draws, so that separate modes stay apart.
        ordered, third = np.sort(values), max(len(values) // 3, 1)
        width = 1.2 * (ordered[third:] - ordered[:-third]).min() * len(values) ** -0.2
        counts = np.histogram(values, edges)[0] / len(values) / step
        density = gaussian_filter1d(counts, np.clip(width / step, 1, _BINS), mode="constant")
        axes.plot(edges[1:] - step / 2, density, color=colour, zorder=2 if name == view.lead else 3)
        if shaded and name == view.lead:
            axes.fill_between(edges[1:] - step / 2, density, color=colour, alpha=0.12, linewidth=0)
        peaks[name] = density.max()
    tallest = min(max(peaks.values(), default=1), 4 * peaks.get(view.lead, np.inf))
    axes.set(xlim=edges[[0, -1]], ylim=(0, 1.06 * tallest or 1), yticks=[])
    axes.locator_params(axis="x", nbins=4)
    axes.spines.left.set_visible(False)


def _shares(axes: Axes, draws: Mapping[str, np.ndarray], view: View, site: str) -> None:
    values = np.unique(np.concatenate(list(draws.values())).round())[:40]
    width = 0.8 / len(draws)
    for place, (name, own) in enumerate(draws.items()):
        shares = (own.round() == values[:, None]).mean(1)
        axes.bar(values - 0.4 + width * place, shares, 0.9 * width, align="edge", color=view.colours[name])
    ticks = values[spaced(len(values), 8)].astype(int)
    named = view.scenario and view.scenario.name == "fault_diagnosis"
    names = [view.scenario.network[site].states[tick] for tick in ticks] if named else ticks
    axes.set_xticks(ticks, [text(name, max(36 // len(ticks), 6)) for name in names])


@styled
def sd_ratios(source: Source) -> Figure:
    """Every scalar's sd under each method, as a share of its sd under the reference."""
    view = view_of(source)
    others = [name for name, fit in view.fits.items() if name != view.lead and not is_point(fit)]
    ratios = {site: _ratios(view, site, others) for site in view.moments if not view.is_discrete(site)}
    worst = {site: max(np.abs(np.log(r)).max() for r in by.values()) for site, by in ratios.items() if by}
    if not worst:
        raise Unsupported("sd_ratios needs two methods that give a continuous quantity a spread.")
    shown = sorted(worst, key=worst.__getitem__, reverse=True)[:_MOST_SITES]
    figure, (axes,) = panels(1, height=0.8 + len(shown) * min(0.2 + 0.08 * len(others), 0.7))
    axes.axvspan(np.exp(-TOLERANCE), np.exp(TOLERANCE), color=BAND, zorder=0)
    axes.axvline(1, color=view.colours[view.lead], linewidth=1)
    for name, offset in zip(others, offsets(len(others)), strict=True):
        for row, site in enumerate(shown):
            own = ratios[site].get(name, np.zeros(0))
            dots, alpha = own[spaced(len(own), _MOST_DOTS)], 0.95 if len(own) < 5 else 0.5
            places = np.full(len(dots), row + offset)
            axes.plot(dots, places, "o", color=view.colours[name], markersize=5, alpha=alpha, mew=0)
    sizes = [view.moments[site][view.lead].shape[1] for site in shown]
    rows(axes, [site if n == 1 else f"{site} ({n:,})" for site, n in zip(shown, sizes, strict=True)])
    axes.update_datalim([(0.6, 0), (1.55, 0)])
    log_scale(axes)
    hidden = f" (the {len(shown)} sites that differ most, of {len(worst)})" if len(worst) > len(shown) else ""
    axes.set_xlabel(f"sd as a share of the sd under {text(view.lead)}{hidden}")
    return key(figure, view.coloured([*others, view.lead]))


def _ratios(view: View, site: str, names: list[str]) -> dict[str, np.ndarray]:
    moments = view.moments[site]
    mean, sd = moments[view.lead]
    varies = sd > 1e-12 * np.abs(mean)
    return {
        name: np.sort(np.nan_to_num(moments[name][1, varies] / sd[varies], nan=1e3).clip(1e-3, 1e3))
        for name in names
        if name in moments and varies.any()
    }


@styled
def cost(source: Source) -> Figure:
    """Accuracy against time: of the posterior where there is a reference, and of held-out predictions."""
    view = view_of(source)
    table = view.comparison.table if view.comparison else pd.DataFrame()
    score = view.comparison and headline_score(view.comparison)
    titles = {
        "distance": f"Greatest distance from {text(view.lead)} (lower is better)",
        score: f"Held-out {text(score)} ({'higher' if score in HIGHER_IS_BETTER else 'lower'} is better)",
        "elbo": "ELBO (higher is better)",
    }
    measures = {
        column: title
        for column, title in titles.items()
        if column and column in table and np.isfinite(table[column].astype(float)).sum() > 1
    }
    if not measures:
        raise Unsupported("cost needs a comparison with a reference, held-out rows or two guides.")
    figure, grid = panels(min(len(measures), 2), height=3, sharex=True)
    for axes, (column, label) in zip(grid, measures.items(), strict=False):
        shown = table[np.isfinite(table[column].astype(float))]
        for name, row in shown.iterrows():
            colour = view.colours.get(name, MUTED)
            mark = {"marker": "o" if name in view.fits else "s", "markersize": 9, "mew": 1.8}
            axes.plot(max(row.seconds, 1e-3), row[column], color=colour, mfc=colour if row.ok else "white", **mark)
        # Differences of under a percent should look as small as they are.
        middle = shown[column].median()
        floor = {"distance": [0, 2 * TOLERANCE], "elbo": [middle - 0.5]}.get(column, [0.98 * middle, 1.02 * middle])
        axes.update_datalim([(span * max(shown.seconds.max(), 1e-3), y) for y in floor for span in (0.2, 1)])
        axes.margins(0.12)
        axes.set(title=label, xlabel="seconds")
        axes.grid()
    log_scale(grid[0])
    return key(figure, {name: view.colours.get(name, MUTED) for name in table.seconds.dropna().index})
