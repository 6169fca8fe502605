"""Simulated customers with a known truth."""

import numpy as np
import pandas as pd

# The percentage of purchases made on discount, and of those that repeat the last brand.
CENTRES = pd.DataFrame([[30.0, 62.0], [48.0, 42.0]], ["brand_loyal", "price_sensitive"], ["on_discount", "same_brand"])
SPREAD = 10.0
SHARES = (0.6, 0.4)


def simulate(seed: int = 0, rows: int = 600) -> pd.DataFrame:
    """The segments overlap, so that over a quarter of the customers are in doubt at the 90% level."""
    random = np.random.default_rng(seed)
    segment = random.choice(len(SHARES), rows, p=SHARES)
    return pd.DataFrame(random.normal(CENTRES.to_numpy()[segment], SPREAD).round(1), columns=CENTRES.columns)
