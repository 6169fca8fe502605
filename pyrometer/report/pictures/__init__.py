"""Each scenario's own pictures. A new one is a function and one line in this table.

A picture's docstring starts with its caption on the page.
"""

from collections.abc import Callable

from matplotlib.figure import Figure

from pyrometer.report.pictures.charts import cohorts, faults, genes, recommendations, segments, two_modes
from pyrometer.report.pictures.galleries import doubt_maps, lives, slices
from pyrometer.report.pictures.regression import effects, triage

PICTURES: dict[str, dict[str, Callable[..., Figure]]] = {
    "house_prices": {"What moves the price": effects},
    "ctr": {"What moves a click": effects},
    "credit_risk": {"Approve, review or decline": triage, "What moves the risk": effects},
    "recommender": {"What to recommend": recommendations},
    "retention": {"Retention by cohort": cohorts},
    "segments": {"The segments": segments},
    "bimodal": {"The target and its approximations": two_modes},
    "fault_diagnosis": {"The likeliest faults": faults},
    "gene_expression": {"The genes that matter": genes},
    "rul": {"Life over time": lives},
    "segmentation": {"Maps of doubt": doubt_maps},
    "tomography": {"Slices of the volume": slices},
}


def caption(picture: Callable[..., Figure]) -> str:
    return " ".join((picture.__doc__ or "").split("\n\n")[0].split())
