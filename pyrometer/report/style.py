"""What all the pictures share: type, panels, and the marks that several of them draw."""

import functools
import io
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from pyrometer.report.colours import BAND, FAINT, INK, MUTED

P = ParamSpec("P")
WIDTH = 10.4  # inches

_EAST_ASIAN = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Hiragino Sans", "Microsoft YaHei")
_STYLE = {
    "font.family": ["DejaVu Sans", *sorted(set(_EAST_ASIAN) & set(fontManager.get_font_names()))],
    "font.size": 9.5,
    "text.color": INK,
    "axes.edgecolor": FAINT,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "xtick.color": FAINT,
    "ytick.color": FAINT,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "xtick.labelsize": 8.5,
    "ytick.labelsize": 8.5,
    "grid.color": BAND,
    "lines.linewidth": 1.6,
    "legend.frameon": False,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.1,
    "svg.fonttype": "none",  # the browser sets the text, in whatever script it is
    "svg.hashsalt": "pyrometer",
}


class Picture(Figure):
    """A figure that shows itself in a notebook, though pyplot does not know it."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()


def in_style() -> Any:
    """Matplotlib's defaults and ours, with the user's settings put back afterwards."""
    return matplotlib.style.context(_STYLE, after_reset=True)


def styled(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    @functools.wraps(draw)
    def drawn(*args: P.args, **kwargs: P.kwargs) -> Figure:
        with in_style(), np.errstate(all="ignore"):  # a failed guide's draws may overflow
            figure = draw(*args, **kwargs)
            for axes in figure.axes:  # ticks are made on first use, and later ones copy these
                axes.xaxis.get_major_ticks(1)
                axes.yaxis.get_major_ticks(1)
        return figure

    return drawn


def text(value: object, most: int = 36) -> str:
    """The user's words as a label: on one line, cut in the middle if long, and never read as mathematics."""
    words = "".join(each if each.isprintable() else " " for each in str(value))
    if len(words) > most:
        words = words[: most // 2] + "…" + words[1 - most // 2 :]
    return words.replace("$", r"\$")


def panels(count: int, columns: int = 3, height: float = 2.3, **shared: Any) -> tuple[Figure, list[Axes]]:
    """A figure of `count` panels, in rows that are each `height` inches."""
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Picture((WIDTH, rows * height + 0.5), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, **shared).ravel()
    for unused in grid[count:]:
        unused.remove()
    return figure, list(grid[:count])


def key(figure: Figure, named: Mapping[str, str]) -> Figure:
    """Name the colours, above the panels."""
    dots = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in named.values()]
    legend = figure.legend(
        dots, ["."] * len(dots), loc="outside upper left", ncols=6, handletextpad=0, columnspacing=1.2
    )
    for entry, label in zip(legend.get_texts(), named, strict=True):
        entry.set_text(text(label, 24))  # a legend would leave out a label that starts with "_"
    return figure


def log_scale(axes: Axes, which: str = "x") -> None:
    """A logarithmic axis with plain numbers on it. Call it once the data is drawn."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    steps = (1, 1.5, 2, 3, 5, 7) if high < 12 * low else (1, 2, 5) if high < 300 * low else (1,)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_locator(NullLocator())


def rows(axes: Axes, labels: Iterable[object]) -> None:
    """Make the vertical axis a list, read from the top."""
    names = [text(label) for label in labels]
    axes.set_yticks(range(len(names)), names, color=INK)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines.left.set_visible(False)
    axes.grid(axis="x")


def offsets(count: int) -> np.ndarray:
    """Where each of `count` methods sits within a row."""
    return (np.arange(count) - (count - 1) / 2) * min(0.7 / count, 0.24)


def intervals(axes: Axes, tables: Mapping[str, pd.DataFrame], colour: Mapping[str, str]) -> None:
    """A dot at `mean` and a line from `lower` to `upper`, for each row of each method's table."""
    for (name, table), offset in zip(tables.items(), offsets(len(tables)), strict=True):
        places = np.arange(len(table)) + offset
        axes.hlines(places, table["lower"], table["upper"], colour[name], linewidth=1.5)
        axes.plot(table["mean"].to_numpy(), places, "o", color=colour[name], markersize=3.5)
    rows(axes, next(iter(tables.values())).index)


def spaced(size: int, most: int) -> np.ndarray:
    """At most `most` evenly spaced positions below `size`, the first and last among them."""
    return np.linspace(0, size - 1, min(size, most)).round().astype(int)
