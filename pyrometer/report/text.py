"""A comparison as plain text."""

import textwrap

import pandas as pd

from pyrometer.inference.comparison import Comparison, score_columns
from pyrometer.inference.fit import Fit

_FORMATS = {"seconds": ".1f", "elbo": ".1f", "k_hat": ".2f", "r_hat": ".3f", "ess": ".0f", "mean_error": ".2f"}


def figures(comparison: Comparison) -> pd.DataFrame:
    """The table's numbers as short strings, without the columns that no method filled."""
    table = comparison.table
    scores = score_columns(table)
    shown = {name: table[name].map(lambda x, spec=spec: _number(x, spec)) for name, spec in _FORMATS.items()}
    ranges = zip(table.sd_ratio_min, table.sd_ratio_max, strict=True)
    shown["sd_ratio"] = pd.Series(
        ["" if pd.isna(low) else f"{low:.2f}-{high:.2f}" for low, high in ranges], table.index
    )
    shown |= {name: table[name].map(lambda x: _number(x, ".0f" if abs(x) >= 1000 else "#.3g")) for name in scores}
    shown["ran"] = pd.Series(
        ["" if pd.isna(ran) or name.startswith(ran) else ran for name, ran in table.ran.items()], table.index
    )
    texts = pd.DataFrame(shown).rename_axis(None)
    return texts.loc[:, (texts != "").any()]


def _number(value: float, spec: str) -> str:
    return "" if pd.isna(value) else format(value, spec).rstrip(".")


def notes(comparison: Comparison) -> list[str]:
    """Each note once, with the methods that it is about unless that is all of them."""
    about: dict[str, list[str]] = {}
    for name, fit in comparison.fits.items():
        for note in dict.fromkeys(fit.diagnostics.notes):
            about.setdefault(note, []).append(name)
    every = len(comparison.fits)
    return [note if len(names) == every else f"{', '.join(names)}: {note}" for note, names in about.items()]


def standing(comparison: Comparison, name: str) -> str:
    """A row's kind: best, ok, doubt, failed, unrun or baseline."""
    if name in comparison.fits:
        return "best" if name == comparison.best else "ok" if comparison.fits[name].diagnostics.ok else "doubt"
    return "unrun" if name in comparison.unrun else "failed" if pd.isna(comparison.table.seconds[name]) else "baseline"


def comparison_text(comparison: Comparison, width: int = 110) -> str:
    table = figures(comparison).assign(verdict=comparison.table.verdict.str.partition(":")[0])
    reasons = [
        f"{name}: {comparison.table.verdict[name].partition(': ')[2]}"
        for name in comparison.table.index
        if standing(comparison, name) in ("doubt", "failed", "unrun")
    ]
    noted = [f"Note: {note}" for note in notes(comparison)]
    paragraphs = [textwrap.fill(each, width, subsequent_indent="  ") for each in (comparison.advice, *reasons, *noted)]
    return "\n".join([table.to_string(), "", *paragraphs])


def fit_text(fit: Fit) -> str:
    """The fit's verdict, and the summary of its smallest sites."""
    brief = fit.brief()
    left = fit.sizes.sum() - len(brief)
    lines = [repr(fit), "", brief.to_string(float_format="{:.4g}".format)] if len(brief) else [repr(fit)]
    return "\n".join(lines + ([f"({left:,} more are in fit.summary())"] if left else []))
