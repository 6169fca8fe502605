"""Write the files that hold the present format still: `python -m tests.saved.remake`, from the repository's root.

Once a format is released, its files stay as they are, and a change to a stored class needs a new format.
"""

from pathlib import Path

import pyro
import pyro.distributions as dist
import torch

import pyrometer as pmr
from pyrometer.data.archive import FORMAT
from tests.saved.small import SMALL, answer, fitted

FOLDER = Path(__file__).with_name(f"format_{FORMAT}")
METHODS = {
    "house_prices": pmr.NUTS(chains=2, draws=40),
    "ctr": "online",
    "recommender": None,
    "retention": pmr.NUTS(chains=2, draws=40),
    "fault_diagnosis": "exact",
}

X, Y = torch.tensor([0.1, 0.5, 0.2]), torch.tensor([4.0, -4.0, 2.0])


def own_model(x, y=None):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Normal(0.0, 3.0))
        pyro.sample("y", dist.Normal(z + x, 0.1), obs=y)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    pmr.fit(pmr.Problem(own_model, X, Y), pmr.NUTS(chains=2, draws=40)).save(FOLDER / "own_model.fit")
    for name, method in METHODS.items():
        fit = fitted(name, method)
        fit.save(FOLDER / f"{name}.fit")
        answer(name, fit).head(20).to_csv(FOLDER / f"{name}.csv")
        if name != "fault_diagnosis":
            SMALL[name].data(1).head(20).to_csv(FOLDER / f"{name}.rows.csv", index=False)
