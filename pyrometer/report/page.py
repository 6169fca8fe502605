"""A comparison as one HTML page, which needs no network and no other file."""

import io
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pandas as pd
from markupsafe import Markup
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

from pyrometer.data.batches import Batches
from pyrometer.data.files import PathLike, atomic
from pyrometer.errors import Unsupported
from pyrometer.inference.comparison import Comparison
from pyrometer.models.bimodal import MEANS, WEIGHTS
from pyrometer.report import plot
from pyrometer.report.pictures import PICTURES, caption
from pyrometer.report.style import in_style
from pyrometer.report.verdict import template, verdict_html
from pyrometer.report.view import View, view_of

Draw = Callable[[View], Figure]

# By chapter, each picture with its heading and how to read it. {lead} is the method they are drawn against.
_CHAPTERS: dict[str, list[tuple[Draw, str, str]]] = {
    "Posteriors": [
        (
            plot.posteriors,
            "Method by method",
            "Against {lead}. The scalars on which the methods differ most come first, and of a large model "
            "only those are shown. A dashed line is a single point.",
        ),
        (
            plot.sd_ratios,
            "Is the uncertainty right?",
            "Each dot is one scalar's sd, against {lead}. Dots left of the grey band are overconfident.",
        ),
        (
            plot.cost,
            "Accuracy against time",
            "A filled mark passed every check. Good held-out scores alone do not prove a posterior right.",
        ),
    ],
    "Convergence": [
        (plot.elbo, "ELBO", "A guide has converged once its curve is level. Higher is closer to the posterior."),
        (plot.traces, "Traces", "The scalars that mix most slowly. Sound chains overlap and show no trend."),
        (plot.ranks, "Ranks", "Where chains agree, each one's bars stay near its line."),
        (plot.autocorrelation, "Autocorrelation", "The sooner it falls to zero, the more each draw is worth."),
    ],
    "Predictions": [
        (
            plot.calibration,
            "Calibration",
            "On held-out rows. A calibrated method stays mostly within the grey bands of chance.",
        ),
        (
            plot.predictions,
            "Predicted against observed",
            "On held-out rows. Bars are 90% intervals, and a perfect prediction lies on the diagonal.",
        ),
    ],
}


class Plate(NamedTuple):
    heading: str
    caption: str
    svg: Markup | None


def write_page(comparison: Comparison, path: PathLike) -> None:
    with atomic(path) as temporary:
        temporary.write_text(page(comparison), encoding="utf-8", errors="replace")


def page(comparison: Comparison) -> str:
    problem, chapters = comparison.problem, {}
    if comparison.fits:
        view = view_of(comparison)
        own = PICTURES.get(problem.scenario.name, {}) if problem.scenario else {}
        plans = _CHAPTERS | {"The answer": [(draw, heading, caption(draw)) for heading, draw in own.items()]}
        chapters = {title: list(_plates(view, plan)) for title, plan in plans.items()}
    sliders = problem.scenario and problem.name == "bimodal" and not problem.scenario.priors
    return template("page.html").render(
        name=problem.name,
        facts=list(_facts(comparison)),
        verdict=Markup(verdict_html(comparison)),
        chapters={title: plates for title, plates in chapters.items() if plates},
        target={"weights": WEIGHTS, "means": MEANS} if sliders else None,
    )


def _facts(comparison: Comparison) -> Iterator[str]:
    for data, role in ((comparison.problem.data, "fitted"), (comparison.test, "held out")):
        if isinstance(data, pd.DataFrame | Batches):
            yield f"{len(data):,} rows {role}"
    seeds = sorted({fit.context.seed for fit in comparison.fits.values()})
    if seeds:
        yield f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"


def _plates(view: View, plan: list[tuple[Draw, str, str]]) -> Iterator[Plate]:
    trusted = view.fits[view.lead].diagnostics.ok
    lead = view.lead if trusted else f"{view.lead}, which did not pass its own checks"
    for draw, heading, words in plan:
        try:
            yield Plate(heading, words.replace("{lead}", lead), _svg(draw(view)))
        except Unsupported:
            continue
        except Exception as error:  # the fits may have taken hours, and one picture must not cost the page
            said = f"This picture could not be drawn ({type(error).__name__}: {error})."
            warnings.warn(f"{heading}: {said}", RuntimeWarning, stacklevel=2)
            yield Plate(heading, said, None)


def _svg(figure: Figure) -> Markup:
    """Matplotlib escapes the text in it."""
    buffer = io.StringIO()
    with in_style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # the browser has them
        unsigned = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.set_dpi(160)
        FigureCanvasSVG(figure).print_svg(buffer, metadata=unsigned)  # savefig would draw it twice
    drawing = buffer.getvalue()
    return Markup(drawing[drawing.index("<svg") :])
