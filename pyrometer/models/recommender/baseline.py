"""Alternating least squares: the point estimate that a team would otherwise use."""

import numpy as np
import torch

from pyrometer.models.recommender.conjugate import affinity
from pyrometer.models.recommender.ridge import Normals, Ratings

Rows = tuple[np.ndarray, np.ndarray]
PENALTIES = (3.0, 8.0, 20.0)


def least_squares(train: Rows, rating: np.ndarray, test: Rows, sizes: tuple[int, int], rank: int) -> np.ndarray:
    """Predictions for `test`, with the factors' penalty chosen on a tenth of the training rows."""
    held = np.arange(len(rating)) % 10 == 1
    fitting, tuning = ((train[0][part], train[1][part]) for part in (~held, held))
    errors = [np.sum((_fit(fitting, rating[~held], tuning, sizes, rank, p) - rating[held]) ** 2) for p in PENALTIES]
    return _fit(train, rating, test, sizes, rank, PENALTIES[int(np.argmin(errors))])


def _fit(train: Rows, rating: np.ndarray, test: Rows, sizes: tuple[int, int], rank: int, penalty: float) -> np.ndarray:
    user, item, values = map(torch.from_numpy, (*train, rating))
    # The spare last place has no ratings, so it stays at zero and serves every newcomer.
    sides = Ratings.by(user, sizes[0] + 1, item, values), Ratings.by(item, sizes[1] + 1, user, values)
    precision, generator = torch.tensor([4.0] + [penalty] * rank), torch.Generator().manual_seed(0)
    traits = [0.3 * torch.randn(1 + rank, size + 1, generator=generator) for size in sizes]
    for _ in range(15):
        for own, side in enumerate(sides):
            traits[own] = Normals(side, traits[1 - own]).draw(torch.zeros_like(traits[own]), precision, spread=0)
    return affinity(traits[0].numpy().T[test[0]], traits[1].numpy().T[test[1]])
