"""Write the files that hold the present format still: `python -m tests.saved.remake`, from the repository's root.

Once a format is released, its files stay as they are, and a change to a stored class needs a new format.
Name scenarios after the command to write only theirs.
"""

import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyrometer as pmr
from pyrometer.data.archive import FORMAT
from pyrometer.inference.posterior import Draws
from tests.saved.small import SMALL, answer, fitted

FOLDER = Path(__file__).with_name(f"format_{FORMAT}")
METHODS = {
    "house_prices": pmr.NUTS(chains=2, draws=40),
    "ctr": "online",
    "recommender": None,
    "retention": pmr.NUTS(chains=2, draws=40),
    "fault_diagnosis": "exact",
    "credit_risk": pmr.NUTS(chains=2, draws=40),
    "segments": pmr.NUTS(chains=2, draws=20),
    "bimodal": pmr.NUTS(chains=2, draws=40),
    "gene_expression": None,
    "rul": None,
    "segmentation": None,
    "tomography": None,
}

X, Y = torch.tensor([0.1, 0.5, 0.2]), torch.tensor([4.0, -4.0, 2.0])


def own_model(x, y=None):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Normal(0.0, 3.0))
        pyro.sample("y", dist.Normal(z + x, 0.1), obs=y)


def write(name):
    fit, rows = fitted(name, METHODS[name]), SMALL[name].data(1)
    if name in ("rul", "segmentation"):  # a few draws of so many weights keep the file small
        fit = replace(fit, posterior=Draws({site: each[:, :2] for site, each in fit.draws.items()}))
    fit.save(FOLDER / f"{name}.fit")
    answer(name, fit).head(20).to_csv(FOLDER / f"{name}.csv")
    if isinstance(rows, pd.DataFrame) and name != "fault_diagnosis":
        rows.head(20).to_csv(FOLDER / f"{name}.rows.csv", index=False)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    if not sys.argv[1:]:
        pmr.fit(pmr.Problem(own_model, X, Y), pmr.NUTS(chains=2, draws=40)).save(FOLDER / "own_model.fit")
    for name in sys.argv[1:] or METHODS:
        write(name)
