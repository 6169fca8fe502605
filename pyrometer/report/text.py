"""A comparison as plain text."""

import textwrap

import pandas as pd

from pyrometer.inference.comparison import FIGURES, Comparison
from pyrometer.inference.fit import Fit

_FORMATS = {"seconds": ".1f", "elbo": ".1f", "k_hat": ".2f", "r_hat": ".3f", "ess": ".0f", "mean_error": ".2f"}


def figures(comparison: Comparison) -> pd.DataFrame:
    """The table's numbers as short strings, without the columns that no method filled."""
    table = comparison.table
    scores = [column for column in table if column not in (*FIGURES, "ok", "verdict")]
    shown = {name: table[name].map(lambda x, spec=spec: _number(x, spec)) for name, spec in _FORMATS.items()}
    ranges = zip(table.sd_ratio_min, table.sd_ratio_max, strict=True)
    shown["sd_ratio"] = pd.Series(
        ["" if pd.isna(low) else f"{low:.2f}-{high:.2f}" for low, high in ranges], table.index
    )
    shown |= {name: table[name].map(lambda x: _number(x, ".0f" if abs(x) >= 1000 else "#.3g")) for name in scores}
    texts = pd.DataFrame(shown).rename_axis(None)
    return texts.loc[:, (texts != "").any()]


def _number(value: float, spec: str) -> str:
    return "" if pd.isna(value) else format(value, spec).rstrip(".")


def comparison_text(comparison: Comparison, width: int = 110) -> str:
    table = figures(comparison).assign(verdict=comparison.table.verdict.str.partition(":")[0])
    reasons = [
        f"{name}: {why.partition(': ')[2]}"
        for name, why in comparison.table.verdict.items()
        if why.startswith(("do", "fail"))
    ]
    notes = dict.fromkeys(f"Note: {note}" for fit in comparison.fits.values() for note in fit.diagnostics.notes)
    paragraphs = [textwrap.fill(each, width, subsequent_indent="  ") for each in (comparison.advice, *reasons, *notes)]
    return "\n".join([table.to_string(), "", *paragraphs])


def fit_text(fit: Fit) -> str:
    """The fit's verdict, and the summary of its smallest sites."""
    brief = fit.brief()
    left = sum(values[0, 0].size for values in fit.draws.values()) - len(brief)
    lines = [repr(fit), "", brief.to_string(float_format="{:.4g}".format)] if len(brief) else [repr(fit)]
    return "\n".join(lines + ([f"({left:,} more are in fit.summary())"] if left else []))
