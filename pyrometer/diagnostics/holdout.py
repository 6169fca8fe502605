"""Checks on rows that a fit has not seen."""

import numpy as np
import pandas as pd

from pyrometer.diagnostics.findings import Diagnostics, check

HIGHER_IS_BETTER = {"auc", "elpd", "iou", "accuracy", "correlation"}
_MISCALIBRATED = 0.1  # no real model is exactly calibrated, and with many rows any test would say so
_WORSE = 0.1  # priors and point estimates differ by a few percent either way


def review_calibration(pit: np.ndarray) -> Diagnostics:
    """Whether the probability integral transforms are near uniform, in the middle and in the tails."""
    pit = np.sort(np.asarray(pit, dtype=float).ravel())
    pit = pit[~np.isnan(pit)]
    if not len(pit):
        return Diagnostics()
    gap = float(np.abs(pit - (np.arange(len(pit)) + 0.5) / len(pit)).max())
    inside = float(np.mean((pit >= 0.05) & (pit <= 0.95)))
    calibrated = gap <= _MISCALIBRATED + 1.6 / len(pit) ** 0.5 and inside >= 0.82 - 1 / len(pit) ** 0.5
    return Diagnostics(figures={"pit_gap": gap}, traces={"pit": pit[:: 1 + len(pit) // 5000]}) + check(
        calibrated,
        "miscalibrated",
        f"Held-out predictions are miscalibrated: 90% intervals hold {inside:.0%} of rows, and predicted quantiles are "
        f"off by up to {gap:.2f}. If nuts shows the same, change the model's likelihood or terms.",
    )


def review_against_baseline(scores: pd.Series, baseline: pd.Series, name: str, rows: int) -> Diagnostics:
    """Whether the first score that both have is clearly worse than the point estimate's."""
    metric = next((each for each in scores.index if each in baseline.dropna().index), None)
    if metric is None:
        return Diagnostics()
    own, other = scores[metric], baseline[metric]
    loss = other - own if metric in HIGHER_IS_BETTER else own - other
    return check(
        not loss > (_WORSE + 1 / rows**0.5) * abs(other),
        "worse_than_baseline",
        f"It predicts worse than {name}: {metric} {own:.4g} against {other:.4g}. Check that it has converged, and that "
        "the priors suit the data's scale.",
    )
