"""Inputs of any size, at seeds and shapes that are not the simulators' own, in memory and as users' files."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from pyrometer.data.network import Node
from pyrometer.data.tilts import TiltSeries, write_mrc
from pyrometer.models.credit_risk.simulate import simulate as applicants
from pyrometer.models.ctr import simulate as ctr
from pyrometer.models.fault_diagnosis.simulate import cases
from pyrometer.models.gene_expression import simulate as genes
from pyrometer.models.house_prices.simulate import simulate as sales
from pyrometer.models.recommender import simulate as recommender
from pyrometer.models.retention.simulate import simulate as cohorts
from pyrometer.models.rul import simulate as rul
from pyrometer.models.segmentation.simulate import cells
from pyrometer.models.segments.simulate import simulate as customers
from pyrometer.models.tomography.simulate import tilt_series, vesicle

_SEED = 41


def wide_sales(seed, rows, idle=55):
    """With `idle` numbers, some with gaps, and 40 agents whose names run to 200 letters."""
    random = np.random.default_rng(seed)
    numbers = pd.DataFrame(random.normal(size=(rows, idle)).round(3)).add_prefix("measure ")
    numbers.iloc[::10, :5] = np.nan
    agents = [f"{number} {'Estate agents, auctioneers and valuers ' * 5}" for number in range(40)]
    return sales(seed, rows).join(numbers).assign(agent=random.choice(agents, rows))


def worded_sales(seed, rows, words):
    """With `words` idle columns of five categories each."""
    grades = np.random.default_rng(seed).choice(["poor", "fair", "good", "fine", "new"], (rows, words))
    return sales(seed, rows).join(pd.DataFrame(grades).add_prefix("grade "))


def clicks(seed, rows):
    return ctr.simulate(seed, rows, 50)


def sparse_clicks(seed, rows):
    return ctr.simulate(seed, rows, rows // 20)


def ratings(seed, count):
    return recommender.ratings(seed, count // 25, 300, count)[0].astype({"user": str, "item": str})


def expression(seed, samples):
    return genes.expression(seed, samples, 20, block=10)[0]


def pumps(seed, units):
    return rul.pumps(seed, units)[0]


def tilts(seed, count):
    return tilt_series(vesicle(_SEED), np.linspace(-60, 60, count), seed=seed)


def network(seed, nodes):
    """Each node has three states, and two parents among the five before it."""
    random, made = np.random.default_rng(seed), {}
    for number in range(nodes):
        parents = tuple(map(str, random.permutation(list(made)[-5:])[:2]))
        made[f"n{number}"] = Node(("low", "usual", "high"), parents, random.dirichlet([1] * 3, [3] * len(parents)))
    return made


_MAKERS = {
    make.__name__: make for make in (wide_sales, clicks, sparse_clicks, ratings, expression, pumps, tilts, network)
} | {"applicants": applicants, "sales": sales, "cohorts": cohorts, "cells": cells, "customers": customers}


def made(case, size):
    """The training data, as much again that is new, and the scenario's options."""
    options = dict(case.options)
    if case.data is None:
        return None, None, options
    data = _MAKERS[case.data](_SEED, size)
    if case.data != "network":
        return data, _MAKERS[case.data](_SEED + 1, size), options
    history = cases(data, 1000, _SEED)
    return data, history, options | {"evidence": history.iloc[0, ::5].to_dict()}


def written(case, size, folder):
    """Writes the training data. Returns its path, if there is any, and the options as flags."""
    data, _, options = made(case, size)
    options = {name: _spelled(value) for name, value in options.items()}
    writers = {pd.DataFrame: _write_table, list: _write_images, TiltSeries: _write_tilts, dict: _write_network}
    paths = [] if data is None else [str(writers[type(data)](data, Path(folder)))]
    return paths, [f"--{name}={value}" for name, value in options.items()]


def _spelled(value):
    return ",".join(map("=".join, value.items())) if isinstance(value, dict) else value


def _write_table(table, folder):
    table.to_csv(folder / "rows.csv", index=False)
    return folder / "rows.csv"


def _write_images(pictures, folder):
    for kind in ("images", "masks"):
        (folder / kind).mkdir()
    for name, pixels, mask in pictures:
        Image.fromarray(pixels[..., 0]).save(folder / "images" / name)
        Image.fromarray(mask).save(folder / "masks" / name)
    return folder


def _write_tilts(series, folder):
    write_mrc(folder / "series.mrc", series.images, series.spacing)
    np.savetxt(folder / "series.tlt", series.angles, "%.3f")
    return folder / "series.mrc"


def _write_network(nodes, folder):
    lines = ["network generated {}"]
    for name, node in nodes.items():
        lines.append(f"variable {name} {{ type discrete [ {len(node.states)} ] {{ {', '.join(node.states)} }}; }}")
    for name, node in nodes.items():
        lines.append(f"probability ( {name}{' | ' * bool(node.parents)}{', '.join(node.parents)} ) {{")
        for index in np.ndindex(node.table.shape[:-1]):
            given = ", ".join(nodes[parent].states[state] for parent, state in zip(node.parents, index, strict=True))
            lines.append(f"  {f'({given})' if index else 'table'} {', '.join(map(str, node.table[index]))};")
        lines.append("}")
    (folder / "network.bif").write_text("\n".join(lines))
    return folder / "network.bif"
