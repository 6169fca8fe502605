"""The race's models, as pyrometer problems and as plain arrays."""

import os
from pathlib import Path

import numpy as np
import torch

import pyrometer as pmr
from benchmarks import reference_models as published
from benchmarks.race import pyro_models
from benchmarks.race.simulated import SIMULATORS, simulate

TABLES = {
    "house_prices": (
        "house_prices/king_county/kc_house_data.csv.gz",
        {"target": "price", "ignore": ["id"], "categorical": ["zipcode"]},
    ),
    "ctr": (
        "ctr/online_shoppers/online_shoppers_intention.csv.gz",
        {"target": "Revenue", "categorical": ["OperatingSystems", "Browser", "Region", "TrafficType"]},
    ),
}
IN_STAN = [*published.POSTERIORDB, "german", "grouped", *TABLES]
KINDS = ["state_space_loop", "state_space", "volatility", "gp_200", "gp_1000", "dp_mixture", "network"]
GUIDED = list(pyro_models.GUIDED)
AUTOGUIDED = ["eight_schools", "ark", "garch", "gauss_mix", "german", "grouped"]
NAMES = [*IN_STAN, *KINDS, *GUIDED]


def data_folder() -> Path:
    return Path(os.environ["PYROMETER_DATA"])


def problem(name: str) -> pmr.Problem:
    if name in TABLES:
        path, options = TABLES[name]
        return pmr.scenario(name, data_folder() / path, **options)
    if name in GUIDED:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = pyro_models.GUIDED[name]().model
    else:
        model = (published.POSTERIORDB | published.MODELS | pyro_models.MODELS)[name]
    return pmr.Problem(model, *published.tensors(arrays(name)))


def own_guide(guided: pmr.Problem) -> pmr.SVI:
    """The default SVI, with the guide that was written beside the model."""
    return pmr.SVI(guided.model.__self__.guide)


def arrays(name: str) -> tuple[np.ndarray, ...]:
    """The arguments of any model but a table's."""
    return simulate(name) if name in SIMULATORS else published.arrays(data_folder(), name)
