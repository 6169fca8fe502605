"""Simulated loan applicants with a known truth."""

import numpy as np
import pandas as pd
from scipy.special import expit

PURPOSES = {"car": -0.2, "home": -0.5, "education": 0.0, "business": 0.5, "other": 0.2}


def default_probability(applicants: pd.DataFrame) -> np.ndarray:
    """The truth: risk climbs once most of the credit limit is in use, and falls with the log of income."""
    log_odds = (
        -2.4
        - 0.8 * np.log(applicants.income / 45_000)
        + 5 * np.maximum(applicants.utilisation - 0.5, 0)
        + 0.6 * applicants.late_payments
        - 0.015 * (applicants.age - 40)
        + applicants.purpose.map(PURPOSES)
    )
    return expit(log_odds.to_numpy(float))


def simulate(seed: int = 0, rows: int = 3000) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    age, strain = random.integers(21, 70, rows), random.normal(size=rows)
    applicants = pd.DataFrame(
        {
            "income": np.round(45_000 * np.exp(0.012 * (age - 45) + random.normal(0, 0.4, rows)), -2),
            "utilisation": expit(strain + random.normal(-0.3, 0.6, rows)).round(3),
            "late_payments": random.binomial(4, expit(strain - 2)),
            "age": age,
            "purpose": random.choice(list(PURPOSES), rows),
        }
    )
    return applicants.assign(default=random.binomial(1, default_probability(applicants)))
