"""Mixing on the simulator, and accuracy on riboflavin. Needs PYROMETER_DATA. Arguments name parts to run."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import pyrometer as pmr
from pyrometer.models.gene_expression.simulate import expression


def simulated():
    table, truth = expression(0)
    fit = pmr.fit(pmr.scenario("gene_expression", table), seed=0)
    found = pmr.genes(fit).head(5).index.isin(truth.index[truth != 0]).sum()
    print(f"simulator: {fit.seconds:.0f} s, {found} of the top 5 genes are true, {fit.diagnostics}")


def riboflavin():
    table = pd.read_csv(Path(os.environ["PYROMETER_DATA"]) / "genes/riboflavin/riboflavin.csv.gz")
    parts = []
    for fold in range(5):
        held = np.arange(len(table)) % 5 == fold
        fit = pmr.fit(pmr.scenario("gene_expression", table[~held], target="y"), seed=0)
        parts.append(fit.predict(table[held]))
        print(f"fold {fold}: {fit.seconds:.0f} s, {fit.diagnostics}")
    predicted = pd.concat(parts).sort_index()
    covered = table["y"].between(predicted["lower"], predicted["upper"]).mean()
    print(f"riboflavin: MSE {((predicted['mean'] - table['y']) ** 2).mean():.3f}, coverage {covered:.3f}")


for part in sys.argv[1:] or ["simulated", "riboflavin"]:
    {"simulated": simulated, "riboflavin": riboflavin}[part]()
