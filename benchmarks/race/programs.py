"""Each model's Stan program, and the data that it reads."""

from pathlib import Path

import numpy as np

from benchmarks import reference_models as published
from benchmarks.race import cases
from benchmarks.race.simulated import GROUPS


def source(name: str) -> str:
    if name in published.POSTERIORDB:
        return (published.folder(cases.data_folder(), name) / "model.stan").read_text()
    return (Path(__file__).parent / "stan" / f"{name}.stan").read_text()


def data(name: str) -> dict:
    if name in published.POSTERIORDB:
        return published.stan_data(cases.data_folder(), name)
    if name in cases.TABLES:
        return _table(name)
    x, *group, y = cases.arrays(name)
    fields = {"N": len(x), "K": x.shape[1], "x": x, "y": y.astype(int)}
    return fields | ({"G": GROUPS, "group": group[0] + 1} if group else {})


def _table(name: str) -> dict:
    """A table as pyrometer encoded it, with its smooth shapes multiplied out."""
    encoded = cases.problem(name)
    features, target, centre, unit = encoded.args
    basis, transform, owner = encoded.kwargs["splines"]
    fixed, centring = encoded.model.fixed, encoded.model.centring
    fields = {"N": len(target), "K": features.shape[1], "C": len(owner), "centre": centre, "unit": unit}
    fields |= {"x": np.hstack([features, basis @ transform]), "roughness": owner @ fixed["curve_scales"]}
    fields["y"] = target.long() if name == "ctr" else target
    for key, (size, level, _) in encoded.kwargs["categories"].items():
        fields |= {f"n_{key}": size, key: level + 1}
        fields |= {f"{key}_scale": fixed.get(f"{key}.scale"), f"{key}_centring": centring.get(f"{key}.effect")}
    return {key: np.asarray(value).tolist() for key, value in fields.items() if value is not None}
