"""Regression on a yes/no target, which `ctr` and `credit_risk` share."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import logit, ndtri
from torch.distributions import Bernoulli

from pyrometer.data.batches import Data
from pyrometer.data.columns import as_yes_no
from pyrometer.diagnostics import scores
from pyrometer.errors import InputError
from pyrometer.inference.posterior import Posterior
from pyrometer.inference.scenario import Baseline
from pyrometer.models.gaussian import COLUMNS
from pyrometer.models.regression.scenario import Regression

# The trapezoid rule over a standard normal, which converges geometrically for the logistic curve.
_NODES = np.linspace(-6, 6, 49)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()


@dataclass(frozen=True, eq=False)
class YesNoRegression(Regression):
    family = Bernoulli

    def response(self, cells: pd.Series) -> np.ndarray:
        return as_yes_no(cells)

    def centre_and_spread(self, y: np.ndarray) -> tuple[float, float]:
        if y.min() == y.max():
            raise InputError(
                f"The target {self.target!r} has only one class: it is "
                f"{'yes' if y[0] else 'no'} in every training row. Give rows of both kinds."
            )
        return float(logit(y.mean())), 1.0

    def predict(self, posterior: Posterior, data: Data, level: float) -> pd.DataFrame:
        """`mean` is the probability of yes, which `lower`, `upper` and `epistemic_sd` are also about."""
        index, centre, sd = self.predictor(posterior, data)
        mean, epistemic_sd = self._probability(centre, sd)
        bounds = np.sort(self.model.mean(centre + ndtri(0.5 + level / 2) * np.stack([-sd, sd])), axis=0)
        table = [mean, np.sqrt(mean * (1 - mean)), epistemic_sd, *bounds]
        return pd.DataFrame(np.column_stack(table), index, COLUMNS)

    def score(self, posterior: Posterior, data: Data) -> pd.Series:
        return _scores(self.observed(data), self._probability(*self.predictor(posterior, data)[1:])[0])

    def pit(self, posterior: Posterior, data: Data) -> np.ndarray:
        return scores.pit_yes_no(self.observed(data), self._probability(*self.predictor(posterior, data)[1:])[0])

    def baseline(self, train: Data, test: Data) -> Baseline:
        from sklearn.linear_model import LogisticRegression

        (x, y), (x_test, y_test) = self.plain_matrices(train, test)
        fitted = LogisticRegression(max_iter=5000).fit(x, y)
        return Baseline("logistic", _scores(y_test, fitted.predict_proba(x_test)[:, 1]))

    def _probability(self, centre: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """The mean and sd of the model's probability, where the predictor is Normal(centre, sd)."""
        parts = []
        for rows in (slice(start, start + 2048) for start in range(0, len(sd), 2048)):
            values = self.model.mean(centre[rows, None] + sd[rows, None] * _NODES)
            mean = (values @ _WEIGHTS).clip(0, 1)
            parts.append((mean, np.sqrt(np.square(values - mean[:, None]) @ _WEIGHTS)))
        return np.hstack(parts)


def _scores(y: np.ndarray, probability: np.ndarray) -> pd.Series:
    metrics = {"log_loss": scores.log_loss, "auc": scores.auc, "calibration_error": scores.calibration_error}
    return pd.Series({name: metric(y, probability) for name, metric in metrics.items()})
