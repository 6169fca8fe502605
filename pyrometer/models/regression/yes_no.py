"""Regression on a yes/no target, which `ctr` and `credit_risk` share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.special import expit, logit, ndtri

from pyrometer.data.batches import Data
from pyrometer.data.columns import as_yes_no
from pyrometer.diagnostics import scores
from pyrometer.errors import InputError
from pyrometer.inference.posterior import Posterior
from pyrometer.inference.scenario import Baseline
from pyrometer.models.regression.baseline import plain_matrices
from pyrometer.models.regression.families import Bernoulli
from pyrometer.models.regression.model import logistic
from pyrometer.models.regression.scenario import Regression

# The trapezoid rule over a standard normal, which converges geometrically for the logistic curve.
_NODES = np.linspace(-6, 6, 49)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()


@dataclass(frozen=True, eq=False)
class YesNoRegression(Regression):
    family = Bernoulli()

    def response(self, cells: pd.Series) -> np.ndarray:
        return as_yes_no(cells)

    def centre_and_unit(self, y: np.ndarray) -> tuple[float, float]:
        if y.min() == y.max():
            raise InputError(
                f"The target {self.target!r} has only one class: it is "
                f"{'yes' if y[0] else 'no'} in every training row. Give rows of both kinds."
            )
        return float(logit(y.mean())), 1.0

    def model(self) -> Callable[..., None]:
        return logistic

    def predict(self, posterior: Posterior, data: Data, level: float) -> pd.DataFrame:
        """`mean` is the probability of yes, which `lower`, `upper` and `epistemic_sd` are also about."""
        index, centre, sd = self.predictor(posterior, data)
        mean, doubt = _probability(centre, sd)
        reach = ndtri(0.5 + level / 2) * sd
        table = [mean, np.sqrt(mean * (1 - mean)), doubt, expit(centre - reach), expit(centre + reach)]
        return pd.DataFrame(np.column_stack(table), index, ["mean", "sd", "epistemic_sd", "lower", "upper"])

    def score(self, posterior: Posterior, data: Data) -> pd.Series:
        return _scores(self.observed(data), _probability(*self.predictor(posterior, data)[1:])[0])

    def pit(self, posterior: Posterior, data: Data) -> np.ndarray:
        return scores.pit_yes_no(self.observed(data), _probability(*self.predictor(posterior, data)[1:])[0])

    def baseline(self, train: Data, test: Data) -> Baseline:
        from sklearn.linear_model import LogisticRegression

        (x, y), (x_test, y_test) = plain_matrices(self, train, test)
        fitted = LogisticRegression(max_iter=5000).fit(x, y)
        return Baseline("logistic", _scores(y_test, fitted.predict_proba(x_test)[:, 1]))


def _probability(centre: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """The mean and sd of sigmoid(Normal(centre, sd))."""
    parts = []
    for rows in (slice(start, start + 1024) for start in range(0, len(sd), 1024)):
        values = centre[rows, None] + sd[rows, None] * _NODES
        torch.from_numpy(values).sigmoid_()  # several times faster than SciPy's
        mean = (values @ _WEIGHTS).clip(0, 1)
        parts.append((mean, np.sqrt(np.square(values - mean[:, None]) @ _WEIGHTS)))
    return np.hstack(parts)


def _scores(y: np.ndarray, probability: np.ndarray) -> pd.Series:
    metrics = {"log_loss": scores.log_loss, "auc": scores.auc, "calibration_error": scores.calibration_error}
    return pd.Series({name: metric(y, probability) for name, metric in metrics.items()})
