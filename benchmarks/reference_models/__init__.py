"""The posteriordb models and German credit as ordinary Pyro models, with their data and published posteriors.

Each is the posterior of its Stan program, under the same parameter names.
"""

import gzip
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch

from benchmarks.reference_models.hierarchies import bym2, eight_schools, election88, gauss_mix, irt, mh, radon, rats
from benchmarks.reference_models.regressions import accel_gp, diamonds, earnings, german, gp_regr, kidiq, ovarian, sblrc
from benchmarks.reference_models.series import ark, arma, garch, hmm, lotka_volterra, uk_drivers
from pyrometer.diagnostics.convergence import columns


def _index(counted_from_one: np.ndarray) -> np.ndarray:
    return counted_from_one.astype(int) - 1


def _interaction(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(a)), a, b, a * b])


def _lags(d: SimpleNamespace) -> tuple:
    order = int(d.K)
    return np.column_stack([d.y[order - k : -k] for k in range(1, order + 1)]), d.y[order:]


def _bases(d: SimpleNamespace) -> tuple:
    return d.Xgp_1, d.slambda_1[:, 0], d.Xgp_sigma_1, d.slambda_sigma_1[:, 0], d.Y


def _voters(d: SimpleNamespace) -> tuple:
    x = np.column_stack([np.ones(len(d.y)), d.black, d.female, d.v_prev_full, d.female * d.black])
    return x, _index(np.stack([d.age, d.edu, d.age_edu, d.state, d.region_full])), d.y


# model: its folder, and its arguments from that folder's data
_SOURCES: dict[Callable[..., None], tuple[str, Callable[[SimpleNamespace], tuple]]] = {
    eight_schools: ("eight_schools-eight_schools_noncentered", lambda d: (d.y, d.sigma)),
    ark: ("arK-arK", _lags),
    arma: ("arma-arma11", lambda d: (d.y,)),
    diamonds: ("diamonds-diamonds", lambda d: (d.X[:, 1:] - d.X[:, 1:].mean(0), d.Y)),
    earnings: ("earnings-logearn_interaction", lambda d: (_interaction(d.height, d.male), np.log(d.earn))),
    kidiq: ("kidiq-kidscore_interaction", lambda d: (_interaction(d.mom_hs, d.mom_iq), d.kid_score)),
    sblrc: ("sblrc-blr", lambda d: (d.X, d.y)),
    garch: ("garch-garch11", lambda d: (d.y, d.sigma1)),
    gp_regr: ("gp_pois_regr-gp_regr", lambda d: (d.x, d.y)),
    gauss_mix: ("low_dim_gauss_mix-low_dim_gauss_mix", lambda d: (d.y,)),
    hmm: ("hmm_example-hmm_example", lambda d: (d.y,)),
    lotka_volterra: ("hudson_lynx_hare-lotka_volterra", lambda d: (np.vstack([d.y_init, d.y]),)),
    irt: ("irt_2pl-irt_2pl", lambda d: (d.y,)),
    mh: ("Mh_data-Mh_model", lambda d: (d.T, d.y)),
    accel_gp: ("mcycle_gp-accel_gp", _bases),
    ovarian: ("ovarian-logistic_regression_rhs", lambda d: (d.x, d.y, d.scale_global, d.slab_scale, d.slab_df)),
    radon: (
        "radon_mn-radon_variable_intercept_slope_noncentered",
        lambda d: (_index(d.county_idx), d.floor_measure, d.log_radon),
    ),
    rats: ("rats_data-rats_model", lambda d: (_index(d.rat), d.x - d.xbar, d.y)),
    bym2: (
        "traffic_accident_nyc-bym2_offset_only",
        lambda d: (_index(d.node1), _index(d.node2), d.scaling_factor, d.E, d.y),
    ),
    uk_drivers: ("uk_drivers-state_space_stochastic_level_stochastic_seasonal", lambda d: (d.x, d.w, d.y)),
    election88: ("election88-election88_full", _voters),
}
POSTERIORDB = {model.__name__: model for model in _SOURCES}
# Those on which every method is tried: each has a published posterior, and takes a guide a moment.
MODELS = {
    model.__name__: model
    for model in (eight_schools, ark, diamonds, earnings, kidiq, sblrc, garch, gp_regr, gauss_mix, german)
}


def folder(data: str | Path, name: str) -> Path:
    return Path(data, "credit/german" if name == "german" else f"posteriordb/{_SOURCES[POSTERIORDB[name]][0]}")


def stan_data(data: str | Path, name: str) -> dict:
    """What a posteriordb model's Stan program reads."""
    path = next(folder(data, name).glob("data.json*"))
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return json.load(file)


def arrays(data: str | Path, name: str) -> tuple[np.ndarray, ...]:
    """The model's arguments: indices as integers, and all else in float64."""
    if name == "german":
        table = np.loadtxt(folder(data, name) / "german.data-numeric")
        x = (table[:, :24] - table[:, :24].mean(0)) / table[:, :24].std(0)
        return np.column_stack([x, np.ones(len(x))]), (table[:, 24] == 2).astype(float)
    fields = SimpleNamespace(**{key: np.array(value, dtype=float) for key, value in stan_data(data, name).items()})
    return _SOURCES[POSTERIORDB[name]][1](fields)


def tensors(values: tuple[np.ndarray, ...]) -> list[torch.Tensor]:
    """In torch's default precision."""
    return [torch.tensor(each, dtype=torch.float32 if each.dtype.kind == "f" else None) for each in values]


def arguments(data: str | Path, name: str) -> list[torch.Tensor]:
    return tensors(arrays(data, name))


def reference(data: str | Path, name: str) -> pd.DataFrame:
    """The published mean and sd of each scalar, with indices counted from 0."""
    table = pd.DataFrame(json.loads((folder(data, name) / "reference.json").read_text())["parameters"]).T
    table.index = table.index.str.replace(r"\[(\d+)\]", lambda found: f"[{int(found[1]) - 1}]", regex=True)
    return table[["mean", "sd"]].astype(float)


def errors(draws: Mapping[str, np.ndarray], truth: pd.DataFrame) -> tuple[float, float]:
    """The worst error of the means in reference sds, and the worst relative error of the sds."""
    names, values = columns(draws)
    found = pd.DataFrame({"mean": values.mean((1, 2)), "sd": values.std((1, 2))}, names).loc[truth.index]
    return ((found["mean"] - truth["mean"]) / truth.sd).abs().max(), (found.sd / truth.sd - 1).abs().max()
