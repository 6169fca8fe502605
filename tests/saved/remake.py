"""Write the files that hold format 1 still: `python -m tests.saved.remake`, from the repository's root.

Once a format is released, its files stay as they are, and a change to a stored class needs a new format.
"""

from pathlib import Path

import pyrometer as pmr
from tests.saved.small import SMALL, answer, fitted

FOLDER = Path(__file__).with_name("format_1")
METHODS = {
    "house_prices": pmr.NUTS(chains=2, draws=40),
    "ctr": "online",
    "recommender": None,
    "retention": pmr.NUTS(chains=2, draws=40),
    "fault_diagnosis": "exact",
}

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, method in METHODS.items():
        fit = fitted(name, method)
        fit.save(FOLDER / f"{name}.fit")
        answer(name, fit).head(20).to_csv(FOLDER / f"{name}.csv")
        if name != "fault_diagnosis":
            SMALL[name].data(1).head(20).to_csv(FOLDER / f"{name}.rows.csv", index=False)
