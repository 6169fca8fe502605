"""The race's models as plain arrays, and as pyrometer problems."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyrometer as pmr
from benchmarks import reference_models as published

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
NAMES = [*published.MODELS, "grouped", *TABLES]
NOT_FOR_PYRO = ("garch", *TABLES)  # it fixes the moving support of the first, and cannot warm up on the others
GROUPS = 300


def data_folder():
    return Path(os.environ["PYROMETER_DATA"])


def grouped(x, group, y):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    intercept = pyro.sample("intercept", dist.Normal(0.0, 2.0))
    scale = pyro.sample("scale", dist.HalfNormal(1.0))
    with pyro.plate("groups", GROUPS):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=intercept + x @ w + scale * z[group]), obs=y)


def _grouped_rows():
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=(10_000, 20)) + rng.normal(size=(10_000, 1)), rng.integers(GROUPS, size=10_000)
    logits = x @ rng.normal(0, 0.3, 20) + rng.normal(0, 0.7, GROUPS)[group] - 0.5
    return x, group, (rng.random(10_000) < 1 / (1 + np.exp(-logits))).astype(float)


def problem(name):
    if name in TABLES:
        path, options = TABLES[name]
        return pmr.scenario(name, data_folder() / path, **options)
    if name == "grouped":
        x, group, y = map(torch.tensor, _grouped_rows())
        return pmr.Problem(grouped, x.float(), group, y.float())
    return pmr.Problem(published.MODELS[name], *published.arguments(data_folder(), name))


def arrays(name, encoded):
    """What a peer's model takes. A table arrives encoded, with its smooth shapes multiplied out."""
    if name == "grouped":
        return _grouped_rows()
    if name not in TABLES:
        return published.arrays(data_folder(), name)
    features, target, centre, unit = encoded.args
    basis, transform, owner = encoded.kwargs["splines"]
    fixed, centring = encoded.model.fixed, encoded.model.centring

    def plain(tensor):
        return None if tensor is None else tensor.numpy()

    levels = {
        key: (size, plain(level), plain(fixed.get(f"{key}.scale")), plain(centring.get(f"{key}.effect")))
        for key, (size, level, _) in encoded.kwargs["categories"].items()
    }
    shapes, scales = plain(basis @ transform), plain(owner @ fixed["curve_scales"])
    return float(centre), float(unit), plain(features), shapes, scales, levels, plain(target)


def reference(name):
    """The published means and sds, or None."""
    return published.reference(data_folder(), name) if name in published.MODELS else None


def moments(draws):
    names, values = published.columns(draws)
    return pd.DataFrame({"mean": values.mean((1, 2)), "sd": values.std((1, 2))}, names)
