"""Simulated monthly cohorts with a known truth."""

import numpy as np
import pandas as pd

TRUTH = {"rate": 0.34, "concentration": 80.0}


def simulate(seed: int = 0, cohorts: int = 36) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    rates = random.beta(TRUTH["rate"] * TRUTH["concentration"], (1 - TRUTH["rate"]) * TRUTH["concentration"], cohorts)
    customers = np.ceil(random.lognormal(4.5, 0.9, cohorts)).astype(int)
    months = (np.datetime64("2022-01") + np.arange(cohorts)).astype(str)
    return pd.DataFrame({"cohort": months, "customers": customers, "retained": random.binomial(customers, rates)})
