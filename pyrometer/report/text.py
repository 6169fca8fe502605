"""A comparison as plain text."""

import textwrap

import numpy as np
import pandas as pd

from pyrometer.inference.comparison import FIGURES, Comparison
from pyrometer.inference.fit import Fit

_FORMATS = {
    "seconds": ".1f",
    "elbo": ".1f",
    "k_hat": ".2f",
    "r_hat": ".3f",
    "ess": ".0f",
    "mean_error": ".2f",
}


def figures(comparison: Comparison) -> pd.DataFrame:
    """The table's numbers as short strings, without the columns that no method filled."""
    table = comparison.table
    scores = [column for column in table if column not in (*FIGURES, "ok", "verdict")]
    shown = {name: table[name].map(lambda x, spec=spec: _number(x, spec)) for name, spec in _FORMATS.items()}
    ranges = zip(table.sd_ratio_min, table.sd_ratio_max, strict=True)
    shown["sd_ratio"] = pd.Series(
        ["" if pd.isna(low) else f"{low:.2f}-{high:.2f}" for low, high in ranges], table.index
    )
    shown |= {
        name: table[name].map(lambda x: _number(x, ".0f" if abs(x) >= 1000 else "#.3g")) for name in scores
    }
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
    notes = dict.fromkeys(
        f"Note: {note}" for fit in comparison.fits.values() for note in fit.diagnostics.notes
    )
    paragraphs = [
        textwrap.fill(each, width, subsequent_indent="  ") for each in (comparison.advice, *reasons, *notes)
    ]
    return "\n".join([table.to_string(), "", *paragraphs])


def fit_text(fit: Fit, most: int = 40) -> str:
    """The fit's verdict, and the summary of its smallest sites, up to about `most` rows."""
    sizes = {name: int(np.prod(values.shape[2:])) for name, values in fit.draws.items()}
    order = sorted(sizes, key=lambda name: sizes[name])
    shown = {
        name
        for name, total in zip(order, np.cumsum([sizes[name] for name in order]), strict=True)
        if total <= most
    }
    lines = [repr(fit)]
    if shown:
        lines += [
            "",
            fit.summary([name for name in sizes if name in shown]).to_string(float_format="{:.4g}".format),
        ]
    if len(shown) < len(sizes):
        lines += [f"({len(sizes) - len(shown)} more sites are in fit.summary())"]
    return "\n".join(lines)
