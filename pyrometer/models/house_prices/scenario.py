"""Sales in, prices with intervals out. The Pyro model is `log_linear` in `models/regression/model.py`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import stdtr, stdtrit

from pyrometer.data.batches import Data
from pyrometer.data.columns import as_numbers, refuse
from pyrometer.data.records import stored
from pyrometer.diagnostics import scores
from pyrometer.errors import InputError
from pyrometer.inference.posterior import Posterior
from pyrometer.inference.problem import Problem
from pyrometer.inference.scenario import Baseline
from pyrometer.models.house_prices.simulate import simulate
from pyrometer.models.regression.baseline import plain_matrices
from pyrometer.models.regression.families import Gaussian
from pyrometer.models.regression.model import log_linear
from pyrometer.models.regression.scenario import Regression

_LARGEST_LOG = 300  # so that a wild row gives a huge price, and no overflow


@dataclass(frozen=True)
class LogPrice:
    """The predictive distribution of log price: Student's t, as for a normal whose variance is uncertain."""

    centre: np.ndarray
    scale: np.ndarray
    freedom: float

    def mean_price(self) -> np.ndarray:
        return _exp(self.centre + self.scale**2 / 2)

    def bounds(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        reach = stdtrit(self.freedom, 0.5 + level / 2) * self.scale
        return self.centre - reach, self.centre + reach

    def scores(self, y: np.ndarray) -> pd.Series:
        return pd.Series(
            {
                "rmse_log": scores.rmse(y, self.centre),
                "rmse": scores.rmse(np.exp(y), self.mean_price()),
                "coverage": scores.coverage(y, *self.bounds(0.9)),
                "elpd": stats.t.logpdf(y, self.freedom, self.centre, self.scale).mean(),
            }
        )


@stored("house_prices")
@dataclass(frozen=True, eq=False)
class HousePrices(Regression):
    """Prices from a table of sales, with smooth effects, pooled categories and intervals."""

    name = "house_prices"
    family = Gaussian()

    target: str = "price"

    def simulate(self, seed: int) -> Problem:
        return self.encode(simulate(seed))

    def response(self, cells: pd.Series) -> np.ndarray:
        prices = as_numbers(cells)
        refuse(cells, prices <= 0, "and a price must be above 0", "Correct it or remove the row.")
        return np.log(prices)

    def centre_and_unit(self, y: np.ndarray) -> tuple[float, float]:
        if y.min() == y.max():
            raise InputError(
                f"The target {self.target!r} is constant: {np.exp(y[0]):g} in every "
                "training row, so there is nothing to learn. Check that it is the right column."
            )
        return float(y.mean()), float(y.std())

    def model(self) -> Callable[..., None]:
        return log_linear

    def predict(self, posterior: Posterior, data: Data, level: float) -> pd.DataFrame:
        """`lower` and `upper` bound the sale price. `epistemic_sd` is the doubt about its expected value."""
        index, centre, doubt = self.predictor(posterior, data)
        log_price = self._log_price(posterior, centre, doubt)
        mean = log_price.mean_price()
        sds = [mean * np.sqrt(np.expm1(np.minimum(sd**2, _LARGEST_LOG))) for sd in (log_price.scale, doubt)]
        table = np.column_stack([mean, *sds, *map(_exp, log_price.bounds(level))])
        return pd.DataFrame(table, index, ["mean", "sd", "epistemic_sd", "lower", "upper"])

    def score(self, posterior: Posterior, data: Data) -> pd.Series:
        return self._log_price(posterior, *self.predictor(posterior, data)[1:]).scores(self.observed(data))

    def outcomes(self, data: Data) -> np.ndarray:
        return np.exp(self.observed(data))

    def pit(self, posterior: Posterior, data: Data) -> np.ndarray:
        log_price = self._log_price(posterior, *self.predictor(posterior, data)[1:])
        return stdtr(log_price.freedom, (self.observed(data) - log_price.centre) / log_price.scale)

    def baseline(self, train: Data, test: Data) -> Baseline:
        """Ridge regression, with the training residuals' sd as its interval."""
        from sklearn.linear_model import Ridge

        (x, y), (x_test, y_test) = plain_matrices(self, train, test)
        ridge = Ridge(tol=1e-8).fit(x, y)
        noise = np.full(len(y_test), scores.rmse(y, ridge.predict(x)))
        return Baseline("ridge", LogPrice(ridge.predict(x_test), noise, np.inf).scores(y_test))

    def _log_price(self, posterior: Posterior, centre: np.ndarray, doubt: np.ndarray) -> LogPrice:
        """With ν degrees of freedom, log sigma has variance 1 / 2ν, and a t has scale² ν / (ν − 2)."""
        log_sigma, sd = self.belief(posterior).scales["sigma"]
        freedom = max(0.5 / max(sd**2, 1e-12), 3)
        return LogPrice(centre, np.sqrt(np.exp(2 * log_sigma - 2 * sd**2) + doubt**2 * (1 - 2 / freedom)), freedom)


def _exp(log: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(log, _LARGEST_LOG))
