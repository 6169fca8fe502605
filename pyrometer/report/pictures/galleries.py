"""A panel for each of `rul`'s units, `segmentation`'s images and `tomography`'s slices."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyrometer.data.columns import column
from pyrometer.report.colours import FAINT
from pyrometer.report.style import key, panels, spaced, styled, text
from pyrometer.report.view import Source, is_point, view_of

_MOST_PIXELS = 400  # along a side


@styled
def lives(source: Source, data: Any = None, most: int = 6) -> Figure:
    """Each unit's predicted remaining life as its readings come in, with a 90% band."""
    view = view_of(source, data)
    codes, units = pd.factorize(column(view.rows, view.scenario.unit))
    table = view.rows[np.isin(codes, spaced(len(units), most))]
    figure, grid = panels(min(len(units), most), sharey=True)
    for name, fit in view.fits.items():
        by_unit = view.scenario.life_over_time(fit.posterior, table).groupby("unit", sort=False, observed=True)
        for axes, (unit, life) in zip(grid, by_unit, strict=False):
            time, colour = life["time"].to_numpy(), view.colours[name]
            axes.plot(time, life["mean"].to_numpy(), color=colour, marker="o" if len(life) == 1 else "", zorder=3)
            if name == view.lead:
                axes.fill_between(time, life["lower"], life["upper"], color=colour, alpha=0.18, linewidth=0)
                axes.plot(time, life["observed"].to_numpy(), color=FAINT, linewidth=2.5)
                axes.set(title=f"Unit {text(unit, 24)}", xlabel=text(view.scenario.time))
    grid[0].set_ylim(bottom=0)
    for axes in grid[::3]:
        axes.set_ylabel("remaining life")
    return key(figure, view.colours | {"what happened": FAINT})


@styled
def doubt_maps(source: Source, data: Any = None, most: int = 3) -> Figure:
    """Images with their true outlines, each pixel's chance of being foreground, all the doubt about it, and
    the part of that doubt which more training images would remove.
    """
    view = view_of(source, data)
    maps = view.scenario.maps(view.fits[view.lead].posterior, view.rows, most)
    figure, grid = panels(4 * len(maps), 4, 2.2)
    layers = {"probability": "Blues", "doubt": "RdPu", "epistemic": "RdPu"}
    tops = {layer: max(getattr(each, layer).max() for each in maps.values()) for layer in layers}
    for row, (name, found) in enumerate(maps.items()):
        first, *others = grid[4 * row : 4 * row + 4]
        _image(first, found.image, "gray")
        first.set_title(text(name, 24))
        if found.mask is not None and 0 < _coarse(found.mask).mean() < 1:
            first.contour(_coarse(found.mask), [0.5], colors="#e69f00", linewidths=0.8).set_rasterized(True)
        for axes, (layer, palette) in zip(others, layers.items(), strict=True):
            top = 1 if layer == "probability" else max(tops[layer], 1e-3)
            _image(axes, getattr(found, layer), palette, (0, top), scale=row == 0)
            axes.set_title(layer if row == 0 else "")
    return key(figure, view.coloured([view.lead]))


@styled
def slices(source: Source) -> Figure:
    """Central planes of the volume. In the xz plane the missing wedge blurs it along the beam."""
    view = view_of(source)
    problem = view.fits[view.lead].problem
    found = {
        name: view.scenario.slices(fit.posterior, problem and problem.data)
        for name, fit in view.fits.items()
        if name == view.lead or is_point(fit)
    }
    lead = found.pop(view.lead)
    volumes = {"truth": lead.pop("truth")} if "truth" in lead else {}
    volumes |= {text(name, 12): each["mean"] for name, each in list(found.items())[:1]}
    volumes |= {f"{text(view.lead, 12)}: {part}": lead[part] for part in ("mean", "draw", "sd") if part in lead}
    figure, grid = panels(3 * len(volumes), len(volumes), 1.9)
    for place, (title, planes) in enumerate(volumes.items()):
        doubt, values = planes is lead.get("sd"), np.concatenate([each.ravel() for each in planes.values()])
        for axes, (plane, image) in zip(grid[place :: len(volumes)], planes.items(), strict=True):
            limits = (0, values.max()) if doubt else tuple(np.quantile(values, [0.002, 0.998]))
            _image(axes, image, "RdPu" if doubt else "gray", limits, scale=doubt)
            axes.set_ylabel("" if place else plane)
        grid[place].set_title(title)
    return figure


def _coarse(values: np.ndarray) -> np.ndarray:
    step = -(-max(values.shape[:2]) // _MOST_PIXELS)
    return values[::step, ::step].astype(float)


def _image(
    axes: Axes, values: np.ndarray, palette: str, limits: tuple[Any, ...] = (None, None), scale: bool = False
) -> None:
    image = axes.imshow(_coarse(values), palette, vmin=limits[0], vmax=limits[1], interpolation="none")
    axes.set(xticks=[], yticks=[], anchor="W")
    axes.spines[:].set_visible(False)
    if scale:
        axes.figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.04, 1))).outline.set_visible(False)
