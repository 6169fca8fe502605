"""The head of the report, which is also what a notebook shows: what to use, and what the rest get wrong."""

from functools import cache
from typing import Any, NamedTuple

import pandas as pd

from pyrometer.diagnostics.holdout import HIGHER_IS_BETTER
from pyrometer.inference.comparison import Comparison, score_columns
from pyrometer.report.colours import MUTED, colours_of
from pyrometer.report.text import figures, notes, standing

_MEANINGS = {
    "seconds": "Time to fit, without the checks",
    "elbo": "Evidence lower bound: among guides, higher is closer to the posterior",
    "k_hat": "Pareto shape of the importance weights, which cannot be relied on above 0.7",
    "r_hat": "Disagreement between chains: at most 1.01 is good",
    "ess": "Effective draws of the worst scalar",
    "mean_error": "The worst error of a mean, in the reference's sds",
    "sd_ratio": "The least and greatest sd, as a share of the reference's",
}


class Entry(NamedTuple):
    """A method's line. `kind` is best, ok, doubt, failed or baseline, and `bar` its relative time."""

    name: str
    kind: str
    status: str
    findings: tuple[str, ...]
    colour: str
    time: str
    bar: float


@cache
def template(name: str) -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # only pages and notebooks need it

    loader = PackageLoader("pyrometer.report")
    settings = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return settings.get_template(name)


def verdict_html(comparison: Comparison) -> str:
    table, best, shades = comparison.table, comparison.best, colours_of(comparison.fits)
    entries = [
        Entry(
            name,
            *_judged(comparison, name),
            shades.get(name, MUTED),
            _time(seconds),
            seconds / max(table.seconds.max(), 1e-9),
        )
        for name, seconds in table.seconds.items()
    ]
    order = ["best", "ok", "doubt", "failed", "baseline"]
    shown = figures(comparison).loc[table.seconds.notna()]
    return template("verdict.html").render(
        best=best,
        summary=_summary(comparison),
        entries=sorted(entries, key=lambda entry: order.index(entry.kind)),
        notes=notes(comparison),
        columns={column: _MEANINGS.get(column, "On held-out rows") for column in shown},
        lines=list(shown.itertuples(name=None)),
    )


def _judged(comparison: Comparison, name: str) -> tuple[str, str, tuple[str, ...]]:
    kind, why = standing(comparison, name), comparison.table.verdict[name].partition(": ")[2]
    if kind == "unrun":
        return "failed", "Not run", (why,)
    if name not in comparison.fits:
        return kind, kind.capitalize(), (why[:1].upper() + why[1:] + "." if kind == "baseline" else why,)
    problems = comparison.fits[name].diagnostics.problems
    if problems:
        return "doubt", "Do not trust", problems
    if name == comparison.reference:
        said = "Passed its own checks, and is the reference that the others are measured against."
    elif name in comparison.agreements:
        said = f"Passed its own checks, and agrees with {comparison.reference}."
    else:
        said = "Passed its own checks."
    return ("best", "Use this", (said,)) if name == comparison.best else ("ok", "Sound", (said,))


def _best_predictor(comparison: Comparison) -> str:
    metric = headline_score(comparison)
    scores = comparison.table[metric].dropna() if metric else pd.Series()
    if len(scores) < 2:
        return ""
    name = scores.idxmax() if metric in HIGHER_IS_BETTER else scores.idxmin()
    return f" On held-out rows, {name} has the best {metric}."


def headline_score(comparison: Comparison) -> str | None:
    return next(iter(score_columns(comparison.table)), None)


def _summary(comparison: Comparison) -> str:
    best, fits, seconds = comparison.best, comparison.fits, comparison.table.seconds
    if best is None:
        advice = "Read what each gets wrong before using any." if fits else "Each one's error is below."
        return advice + _best_predictor(comparison)
    passed = [name for name, fit in fits.items() if fit.diagnostics.ok]
    if len(fits) == 1:
        return f"It passed every check, in {_time(seconds[best])}."
    if len(passed) == 1:
        return f"It is the only method that passed every check, and it took {_time(seconds[best])}."
    slowest = max(passed, key=seconds.__getitem__)
    return (
        f"It is the quickest of the {len(passed)} methods that passed every check: "
        f"{_time(seconds[best])}, against {_time(seconds[slowest])} for {slowest}."
    )


def _time(seconds: float) -> str:
    if pd.isna(seconds):
        return ""
    return f"{seconds:,.{0 if seconds >= 20 else 1 if seconds >= 0.5 else 2}f} s" if seconds >= 0.01 else "<0.01 s"
