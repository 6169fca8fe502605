"""Simulated sales with a known truth."""

import numpy as np
import pandas as pd

# The change in log price for a square foot, a bedroom and a year of age, and the noise about it.
TRUTH = {"area.slope": 0.0008, "bedrooms.slope": 0.05, "age.slope": -0.004, "sigma": 0.08}


def simulate(seed: int = 0, rows: int = 1000) -> pd.DataFrame:
    """Larger houses have more bedrooms, so the two slopes are correlated, which a mean-field guide misses."""
    random = np.random.default_rng(seed)
    size = random.normal(size=rows)
    houses = pd.DataFrame(
        {
            "area": np.round(1500 + 100 * size),
            "bedrooms": np.round(3 + size + 0.4 * random.normal(size=rows)).clip(1, 6).astype(int),
            "age": random.integers(0, 80, rows),
        }
    )
    log_price = 11.4 + sum(TRUTH[f"{name}.slope"] * houses[name] for name in houses)
    return houses.assign(price=np.exp(log_price + random.normal(0, TRUTH["sigma"], rows)).round(-2))
