"""Ratings from known biases and factors."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pyrometer.models.recommender.conjugate import affinity

RANK = 2


@dataclass(frozen=True)
class Truth:
    """Each user's and item's bias and factors. User n is called `u{n}` and item n `i{n}`."""

    users: np.ndarray
    items: np.ndarray
    level: float = 3.5
    noise: float = 0.5

    def mean(self, user: np.ndarray | int, item: np.ndarray | int) -> np.ndarray:
        return self.level + affinity(self.users[user], self.items[item])


def ratings(
    seed: int = 0, users: int = 36, items: int = 24, count: int = 640, rank: int = RANK
) -> tuple[pd.DataFrame, Truth]:
    """`count` ratings of distinct pairs, chosen at random."""
    random = np.random.default_rng(seed)
    scale = np.array([0.35, *[0.85 / rank**0.25] * rank])
    truth = Truth(*(scale * random.standard_normal((size, 1 + rank)) for size in (users, items)))
    user, item = np.divmod(random.choice(users * items, count, replace=False), items)
    means = [truth.mean(user[at : at + 100_000], item[at : at + 100_000]) for at in range(0, count, 100_000)]
    table = {
        "user": pd.Categorical.from_codes(user, [f"u{n}" for n in range(users)]),
        "item": pd.Categorical.from_codes(item, [f"i{n}" for n in range(items)]),
        "rating": np.concatenate(means) + truth.noise * random.standard_normal(count),
    }
    return pd.DataFrame(table), truth
