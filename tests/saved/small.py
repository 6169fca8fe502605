"""A small simulated problem for each scenario, and rows to predict."""

from functools import cache
from typing import Any, NamedTuple

import pyrometer as pmr
from pyrometer.models.credit_risk.simulate import simulate as applicants
from pyrometer.models.ctr.simulate import simulate as clicks
from pyrometer.models.fault_diagnosis.simulate import cases, cooling_loop
from pyrometer.models.gene_expression.simulate import expression
from pyrometer.models.house_prices.simulate import simulate as sales
from pyrometer.models.recommender.simulate import ratings
from pyrometer.models.retention.simulate import simulate as cohorts
from pyrometer.models.rul.simulate import pumps
from pyrometer.models.segmentation.simulate import cells
from pyrometer.models.segments.simulate import simulate as customers
from pyrometer.models.tomography.simulate import tilt_series, vesicle, wedge


class Small(NamedTuple):
    """`data(0)` is the training data and `data(1)` new rows. `method` is the default, or one cut short."""

    data: Any
    options: dict = {}  # noqa: RUF012
    method: Any = "auto"
    updates: bool = False


SHORT = pmr.Gibbs(chains=2, draws=20, warmup=10)
SMALL = {
    "house_prices": Small(lambda seed: sales(seed, 150), updates=True),
    "ctr": Small(
        lambda seed: clicks(seed, 300, 5), {"groups": "user", "time": "time", "terms": "linear"}, updates=True
    ),
    "credit_risk": Small(lambda seed: applicants(seed, 300), {"terms": "linear"}, updates=True),
    "recommender": Small(lambda seed: ratings(seed, 12, 10, 80)[0], {"rank": 2}, SHORT, updates=True),
    "retention": Small(lambda seed: cohorts(seed, 12), updates=True),
    "segments": Small(lambda seed: customers(seed, 100), method="normal"),
    "bimodal": Small(lambda seed: None),
    "fault_diagnosis": Small(lambda seed: cases(cooling_loop(), 20, seed) if seed else None, updates=True),
    "gene_expression": Small(lambda seed: expression(seed, 30, 20, 2)[0], method=SHORT),
    "rul": Small(lambda seed: pumps(seed, 5)[0], {"members": 1, "window": 10}, pmr.SVI(steps=5)),
    "segmentation": Small(lambda seed: cells(seed, 3), {"members": 1}, pmr.SVI(steps=3)),
    "tomography": Small(
        lambda seed: tilt_series(vesicle(0, 8), wedge(30), seed=seed), method=pmr.SGLD(chains=2, draws=20)
    ),
}


@cache
def fitted(name, method=None):
    small = SMALL[name]
    return pmr.fit(pmr.scenario(name, small.data(0), **small.options), method or small.method)


def answer(name, fit):
    """Predictions of new rows, or the summary where a scenario has nothing to predict."""
    return fit.summary() if name in ("bimodal", "fault_diagnosis") else fit.predict(SMALL[name].data(1))
