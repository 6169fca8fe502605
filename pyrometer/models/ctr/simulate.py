"""A simulated 30-day click stream with a known truth."""

import numpy as np
import pandas as pd
from scipy.special import expit

CATEGORIES = {"books": -0.3, "fashion": 0.4, "garden": -0.4, "phones": 0.3, "sport": 0.0, "toys": 0.0}
DEVICES = {"desktop": 0.2, "mobile": -0.2, "tablet": 0.0}


def simulate(seed: int = 0, rows: int = 5000, users: int = 80) -> pd.DataFrame:
    """The stream, in time order."""
    return simulate_with_truth(seed, rows, users)[0]


def simulate_with_truth(seed: int = 0, rows: int = 5000, users: int = 80) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The stream, and for each row its true `probability` and whether its user is a `bargain_hunter`.

    Bargain hunters seldom click unless there is a discount. Impulse buyers click more, at any price.
    """
    random = np.random.default_rng(seed)
    hunter = random.random(users) < 0.4
    keenness = np.where(hunter, -0.7, 0.5) + random.normal(0, 0.35, users)
    thrift = np.where(hunter, 7.0, 0.0) + random.normal(0, 2, users)
    user = random.integers(users, size=rows)
    category, device = (random.integers(len(names), size=rows) for names in (CATEGORIES, DEVICES))
    stream = pd.DataFrame(
        {
            "time": np.datetime64("2024-03-01", "s") + np.sort(random.integers(30 * 86_400, size=rows)),
            "user": pd.Index([f"u{number:03}" for number in range(users)]).take(user),
            "category": pd.Index(list(CATEGORIES)).take(category),
            "device": pd.Index(list(DEVICES)).take(device),
            "dwell": random.lognormal(3, 0.8, rows).round(1),
            "cart": random.random(rows) < 0.2,
            "latency": random.gamma(4, 60, rows).round(),
            "discount": random.choice([0, 0.1, 0.2, 0.3, 0.5], rows, p=[0.4, 0.2, 0.15, 0.15, 0.1]),
        }
    )
    probability = expit(
        -1.3
        + keenness[user]
        + thrift[user] * (stream.discount - 0.15)
        + 0.6 * (np.log(stream.dwell) - 3)
        + 1.0 * stream.cart
        - 0.002 * (stream.latency - 240)
        + np.array(list(CATEGORIES.values()))[category]
        + np.array(list(DEVICES.values()))[device]
    )
    truth = pd.DataFrame({"probability": probability, "bargain_hunter": hunter[user]})
    return stream.assign(clicked=random.binomial(1, probability)), truth
