"""The point estimate that a team would otherwise use, and the scores that it shares with the network."""

import numpy as np
import pandas as pd

from pyrometer.diagnostics import scores
from pyrometer.inference.scenario import Baseline
from pyrometer.models.rul.windows import Windows


def point_scores(observed: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """The RMSE, and NASA's score summed over rows, which punishes lateness more (Saxena et al. 2008)."""
    error = predicted - observed
    penalty = np.expm1(np.minimum(np.where(error < 0, -error / 13, error / 10), 600))
    return {"rmse": scores.rmse(observed, predicted), "nasa_score": float(penalty.sum())}


def features(windows: Windows, rows: np.ndarray) -> np.ndarray:
    """Each input's mean over the last 2 and 5 blocks, and how far that is from its means over 10 and 20."""
    blocks = windows.of(rows).numpy()
    there = blocks[..., -1:]
    short, middle, long, whole = (
        (blocks * there)[:, -span:].sum(1) / there[:, -span:].sum(1) for span in (2, 5, 10, 20)
    )
    return np.column_stack([short, middle, short - middle, middle - long, middle - whole])


def boosting(x: np.ndarray, y: np.ndarray, test_x: np.ndarray, test_y: np.ndarray) -> Baseline:
    from sklearn.ensemble import HistGradientBoostingRegressor

    trees = HistGradientBoostingRegressor(max_features=0.3, early_stopping=False, random_state=0).fit(x, y)
    return Baseline("boosting", pd.Series(point_scores(test_y, trees.predict(test_x))))
