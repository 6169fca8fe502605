"""One chart each for `bimodal`, `retention`, `segments`, `recommender`, `fault_diagnosis` and `gene_expression`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter
from scipy.stats import norm

from pyrometer.decisions import genes as gene_ranking
from pyrometer.decisions import marginals
from pyrometer.decisions.recommend import recommend
from pyrometer.errors import Unsupported
from pyrometer.models.bimodal import MEANS, WEIGHTS
from pyrometer.report.colours import FAINT, MUTED
from pyrometer.report.posteriors import densities
from pyrometer.report.style import intervals, key, offsets, panels, rows, spaced, styled, text
from pyrometer.report.view import Source, view_of

_TARGET = "#dde1e8"
_MOST_DOTS = 3000


def _percent() -> FuncFormatter:
    return FuncFormatter(lambda share, _: f"{100 * share:.4g}%")


@styled
def two_modes(source: Source) -> Figure:
    """The target density in grey, and each method's draws. One Gaussian must choose between the modes."""
    view = view_of(source)
    figure, (axes,) = panels(1, height=3)
    densities(axes, {name: fit.draws["x"].ravel() for name, fit in view.fits.items()}, view, shaded=False)
    if view.scenario.priors:
        return key(figure, view.colours)
    x = np.linspace(min(MEANS) - 4, max(MEANS) + 4, 300)
    axes.fill_between(x, norm.pdf(x[:, None], MEANS) @ WEIGHTS, color=_TARGET, linewidth=0, zorder=0)
    axes.set(xlim=x[[0, -1]], ylim=(0, max(axes.get_ylim()[1], 0.3)), xlabel="x")
    return key(figure, {"the target": _TARGET} | view.colours)


@styled
def cohorts(source: Source, most: int = 24) -> Figure:
    """Each cohort's rate with its 90% interval. Pooling draws a small cohort's raw share toward the rest."""
    view = view_of(source)
    known, (customers, retained) = view.scenario.known, view.scenario.totals
    chosen = spaced(len(customers), most)
    names = [known.levels[place] for place in chosen] if known else ["everyone"]
    labels = [f"{name} (n = {count:,.0f})" for name, count in zip(names, customers[chosen], strict=True)]
    table = pd.DataFrame({known.name if known else "cohort": names}, labels)
    figure, (axes,) = panels(1, height=0.9 + len(names) * (0.14 + 0.04 * len(view.fits)))
    intervals(axes, {name: fit.predict(table) for name, fit in view.fits.items()}, view.colours)
    axes.plot((retained / customers)[chosen], range(len(names)), "D", color=FAINT, markersize=5, zorder=1)
    part = f" ({len(names)} of {len(customers):,} cohorts)" if len(customers) > most else ""
    axes.set_xlabel(f"retention rate{part}")
    axes.xaxis.set_major_formatter(_percent())
    return key(figure, view.colours | {"raw share": FAINT})


@styled
def segments(source: Source, data: Any = None) -> Figure:
    """Customers on the columns that best tell the segments apart. Colours blend where membership is in doubt,
    and rings mark the segments' centres.
    """
    view = view_of(source, data)
    fit, scenario = view.fits[view.lead], view.scenario
    table = view.rows if data is not None or fit.problem is None else fit.problem.data
    table = table.iloc[spaced(len(table), _MOST_DOTS)]
    predicted, profiles = fit.predict(table), scenario.profiles(fit.posterior)
    chances = predicted[[f"segment_{k}" for k in range(scenario.segments)]].to_numpy()
    shades = colormaps["Dark2"](np.arange(scenario.segments) % 8)[:, :3]
    telling = np.argsort(-fit.posterior.moments("means")[0].std(0))[:2]
    numbers, standard = scenario.encoder.numbers, scenario.encoder.encode(table).numbers
    places = [np.asarray(numbers[j].original(standard[:, j])) for j in telling]
    figure, (cloud, sure) = panels(2, height=3.6, width_ratios=(3, 2))
    up = places[1] if len(places) > 1 else predicted["mean"].to_numpy()
    cloud.scatter(places[0], up, 13, (chances @ shades).clip(0, 1), alpha=0.8, linewidths=0, rasterized=True)
    names = [numbers[j].name for j in telling]
    if len(names) > 1:
        cloud.scatter(*(profiles[name] for name in names), 130, "white", edgecolors=shades, linewidths=3)
    cloud.set(title=f"By {text(view.lead)}", xlabel=text(names[0]))
    cloud.set_ylabel(text(names[1]) if len(names) > 1 else "probability of the likeliest segment")
    groups = [predicted["mean"][predicted.segment == k].to_numpy() for k in range(scenario.segments)]
    sure.hist(groups, np.linspace(1 / scenario.segments, 1 + 1e-9, 16), stacked=True, color=shades, rwidth=0.9)
    sure.set(title="How sure each membership is", xlabel="probability of the likeliest segment", ylabel="customers")
    sure.xaxis.set_major_formatter(_percent())
    shares = enumerate(profiles["(share)"])
    return key(figure, {f"segment {k} ({share:.0%})": to_hex(shades[k]) for k, share in shares})


@styled
def recommendations(source: Source, k: int = 8) -> Figure:
    """The best unrated items for the users with the most and the fewest ratings, with 90% intervals for the
    mean rating. Doubt is wider where less is known, and that is where exploring pays.
    """
    view = view_of(source)
    scenario = view.scenario
    counts = np.diff(scenario.known.starts)
    unfinished = np.flatnonzero(counts < len(scenario.known.items))
    if not len(unfinished):
        raise Unsupported("Every user has rated every item, so there is nothing to recommend.")
    users = unfinished[counts[unfinished].argsort()[::-1][spaced(len(unfinished), 2)]]
    figure, grid = panels(len(users), height=3.2, sharex=True)
    for axes, place in zip(grid, users, strict=True):
        user = scenario.known.users.names[place]
        items = list(recommend(view.fits[view.lead], user, k, "mean")["item"])
        pairs = pd.DataFrame({scenario.user: user, scenario.item: items}, items)
        tables = {}
        for name, fit in view.fits.items():
            mean, sd = fit.predict(pairs)[["mean", "epistemic_sd"]].to_numpy().T
            lower, upper = norm.ppf([[0.05], [0.95]]) * sd + mean
            tables[name] = pd.DataFrame({"mean": mean, "lower": lower, "upper": upper}, items)
        intervals(axes, tables, view.colours)
        axes.set(title=f"User {text(user, 24)}, who has rated {counts[place]:,}", xlabel=text(scenario.target))
    return key(figure, view.colours)


@styled
def faults(source: Source, most: int = 12) -> Figure:
    """The probability of each fault, given the evidence."""
    view = view_of(source)
    ranked = {name: marginals.faults(fit).set_index(["node", "state"]).probability for name, fit in view.fits.items()}
    top = ranked[view.lead].index[:most]
    if top.empty:
        raise Unsupported("Every node without parents was observed. Name the nodes to rank with faults=.")
    figure, (axes,) = panels(1, height=0.8 + len(top) * (0.14 + 0.16 * len(ranked)))
    width = min(0.7 / len(ranked), 0.24)
    for (name, chances), offset in zip(ranked.items(), offsets(len(ranked)), strict=True):
        bars = axes.barh(np.arange(len(top)) + offset, chances[top], 0.9 * width, color=view.colours[name])
        if name == view.lead:
            axes.bar_label(bars, fmt="{:.1%}", padding=6, color=MUTED, fontsize=8.5)
    rows(axes, [f"{node}: {state}" for node, state in top])
    axes.set(xlabel="probability", xlim=(0, min(1.08, 1.15 * axes.get_xlim()[1])))
    axes.xaxis.set_major_formatter(_percent())
    return key(figure, view.colours)


@styled
def genes(source: Source, most: int = 14) -> Figure:
    """The genes likeliest to matter: each one's effect on the trait with its 90% interval, and the
    probability that it moves the trait by more than 0.05 sd.
    """
    view = view_of(source)
    ranked = {name: gene_ranking.genes(fit).rename(columns={"effect": "mean"}) for name, fit in view.fits.items()}
    top = {name: table.loc[ranked[view.lead].index[:most]] for name, table in ranked.items()}
    count = len(top[view.lead])
    figure, (effect, chance) = panels(2, height=0.9 + 0.28 * count, width_ratios=(3, 1), sharey=True)
    for (name, table), offset in zip(top.items(), offsets(len(top)), strict=True):
        chance.barh(np.arange(count) + offset, table.probability, 0.2, color=view.colours[name])
    intervals(effect, top, view.colours)
    effect.axvline(0, color=FAINT, linewidth=1, zorder=1)
    effect.set_xlabel(f"change in {text(view.scenario.target)} for one unit of the gene")
    chance.set(xlabel="probability that it matters", xlim=(0, 1))
    chance.tick_params(axis="y", length=0)
    chance.xaxis.set_major_formatter(_percent())
    return key(figure, view.colours)
