"""Pictures of `house_prices`, `ctr` and `credit_risk`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from pyrometer.decisions.triage import decide
from pyrometer.errors import Unsupported
from pyrometer.models.regression.scenario import Regression
from pyrometer.models.regression.yes_no import YesNoRegression
from pyrometer.report.colours import FAINT, MUTED
from pyrometer.report.style import intervals, key, panels, rows, spaced, styled, text
from pyrometer.report.view import Source, View, view_of

_MOST_LEVELS, _MOST_DOTS = 8, 2000
_DECISIONS = {"approve": "#7fb89c", "review": "#1d2330", "decline": "#e2948a"}


@styled
def effects(source: Source, most: int = 9) -> Figure:
    """The largest terms of the regression, with 90% intervals. A category with many levels shows its highest,
    its lowest and some between, and a pair of columns shows what it adds to their separate effects.
    """
    view = view_of(source)
    if not isinstance(view.scenario, Regression):
        raise Unsupported("effects needs a fit of house_prices, ctr or credit_risk.")
    curves = {name: view.scenario.effect_curves(fit.posterior) for name, fit in view.fits.items()}
    sizes = {term: np.nan_to_num(table["mean"].std()) for term, table in curves[view.lead].items()}
    terms = sorted(sizes, key=sizes.__getitem__, reverse=True)[:most]
    if not terms:
        raise Unsupported("This regression has no term but its intercept.")
    figure, grid = panels(len(terms), 2 if len(terms) == 4 else 3)
    categories = {effect.name: effect.slope_on for effect in view.scenario.formula.effects}
    unit = f"effect on {'log ' + text(view.scenario.target, 14) if view.scenario.model.noisy else 'log odds'}"
    for axes, term in zip(grid, terms, strict=True):
        tables, lead = {name: each[term] for name, each in curves.items()}, curves[view.lead][term]
        if lead.index.nlevels > 1:
            _surface(axes, lead["mean"])
        elif term in categories or len(lead) == 2:
            order = np.argsort(-lead["mean"].to_numpy())[spaced(len(lead), _MOST_LEVELS)]
            shown = {name: each.iloc[order].rename(index=_level) for name, each in tables.items()}
            intervals(axes, shown, view.colours)
            axes.axvline(0, color=FAINT, linewidth=1, zorder=1)
            axes.set_xlabel(unit if categories.get(term) is None else f"{unit}, per unit")
            axes.locator_params(axis="x", nbins=4)
        else:
            _curve(axes, tables, view)
            axes.set_ylabel(unit)
        many = term in categories and len(lead) > _MOST_LEVELS
        axes.set_title(text(term, 28) + (f" ({_MOST_LEVELS} of {len(lead):,})" if many else ""))
    return key(figure, view.colours)


def _level(value: Any) -> str:
    words = f"{round(value, 9) + 0:g}" if isinstance(value, float) else str(value) or "(empty)"
    return words if len(words) <= 16 else words[:15] + "…"


def _curve(axes: Axes, tables: Mapping[str, pd.DataFrame], view: View) -> None:
    axes.axhline(0, color=FAINT, linewidth=1)
    for name, table in tables.items():
        along, colour = table.index.to_numpy(), view.colours[name]
        axes.plot(along, table["mean"].to_numpy(), color=colour, zorder=3 if name == view.lead else 2)
        if name == view.lead:
            axes.fill_between(along, table["lower"], table["upper"], color=colour, alpha=0.14, linewidth=0)
        else:
            axes.plot(along, table[["lower", "upper"]].to_numpy(), color=colour, linewidth=0.6)
    axes.margins(x=0)
    if along.dtype.kind == "M":
        dates = AutoDateLocator(minticks=2, maxticks=5)
        axes.xaxis.set(major_locator=dates, major_formatter=ConciseDateFormatter(dates))
    else:
        axes.locator_params(axis="x", nbins=4)


def _surface(axes: Axes, heights: pd.Series) -> None:
    """Knots are drawn evenly, since they sit at quantiles: each cell then holds a like share of the rows."""
    grid = heights.unstack(sort=False).T
    image = axes.imshow(grid.to_numpy(), "RdBu_r", CenteredNorm(), aspect="auto", origin="lower")
    for axis, values, count in ((axes.xaxis, grid.columns, 3), (axes.yaxis, grid.index, 5)):
        places = spaced(len(values), count)
        axis.set_ticks(places, [text(_knot(values[place]), 12) for place in places])
        axis.set_label_text(text(values.name or "", 22))
    bar = axes.figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.04, 1)))
    bar.outline.set_visible(False)


def _knot(value: Any) -> str:
    if isinstance(value, pd.Timestamp):
        return str(value.date())
    return f"{float(f'{value:.4g}'):,.10g}" if isinstance(value, float) else str(value)


@styled
def triage(
    source: Source, data: Any = None, cost_default: float = 5.0, cost_decline: float = 1.0, budget: float = 0.1
) -> Figure:
    """Each applicant by their probability of default and the doubt about it. Those sent for review are the
    ones whose decision that doubt could most profitably change.

    The costs and the budget are those of `pyrometer.triage`.
    """
    view = view_of(source, data)
    if not isinstance(view.scenario, YesNoRegression):
        raise Unsupported("triage needs a fit of credit_risk or ctr.")
    predicted = {name: fit.predict(view.rows) for name, fit in view.fits.items()}
    decided = {
        name: decide(table, cost_default, cost_decline, budget).decision.to_numpy() for name, table in predicted.items()
    }
    figure, (cloud, split) = panels(2, height=3.2, width_ratios=(3, 2))
    lead, dots = predicted[view.lead], spaced(len(decided[view.lead]), _MOST_DOTS)
    shades = [_DECISIONS[each] for each in decided[view.lead][dots]]
    cloud.scatter(lead["mean"].iloc[dots], lead["epistemic_sd"].iloc[dots], 11, shades, linewidths=0, rasterized=True)
    cloud.axvline(cost_decline / (cost_default + cost_decline), color=MUTED, linewidth=1, linestyle=(0, (3, 3)))
    cloud.set(xlabel="probability", ylabel="doubt (epistemic sd)", xlim=0, ylim=0)
    cloud.set_title(f"By {text(view.lead, 20)}; a default costs {cost_default / cost_decline:g} times a lost payer")
    cloud.xaxis.set_major_formatter(PercentFormatter(1, 0))
    left = np.zeros(len(decided))
    for decision, shade in _DECISIONS.items():
        shares = np.array([(each == decision).mean() for each in decided.values()])
        bars = split.barh(np.arange(len(decided)), shares, 0.55, left, color=shade)
        split.bar_label(
            bars,
            [f"{share:.0%}" if share >= 0.08 else "" for share in shares],
            label_type="center",
            color="white" if decision == "review" else "black",
            fontsize=8,
        )
        left += shares
    rows(split, decided)
    split.set(title="Each method's split", xticks=[], xlim=(0, 1))
    split.spines.bottom.set_visible(False)
    return key(figure, _DECISIONS)
