"""Sales in, prices with intervals out."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import stdtr, stdtrit
from torch.distributions import Normal

from pyrometer.data.batches import Data
from pyrometer.data.columns import as_numbers, refuse
from pyrometer.data.records import stored
from pyrometer.diagnostics import scores
from pyrometer.errors import InputError
from pyrometer.inference.posterior import Posterior
from pyrometer.inference.problem import Problem
from pyrometer.inference.scenario import Baseline
from pyrometer.models.gaussian import COLUMNS
from pyrometer.models.house_prices import model
from pyrometer.models.house_prices.simulate import simulate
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
    family = Normal

    target: str = "price"

    def simulate(self, seed: int) -> Problem:
        return self.encode(simulate(seed))

    def response(self, cells: pd.Series) -> np.ndarray:
        prices = as_numbers(cells)
        refuse(cells, prices <= 0, "and a price must be above 0", "Correct it or remove the row.")
        return np.log(prices)

    def centre_and_spread(self, y: np.ndarray) -> tuple[float, float]:
        if y.min() == y.max():
            raise InputError(
                f"The target {self.target!r} is constant: {np.exp(y[0]):g} in every "
                "training row, so there is nothing to learn. Check that it is the right column."
            )
        return float(y.mean()), float(y.std())

    def program(self) -> Callable[..., None]:
        return model.log_linear

    def predict(self, posterior: Posterior, data: Data, level: float) -> pd.DataFrame:
        """`lower` and `upper` bound the sale price. `epistemic_sd` is that of its expected value."""
        index, log_price, epistemic_sd = self._log_price(posterior, data)
        mean = log_price.mean_price()
        sds = [mean * np.sqrt(np.expm1(np.minimum(sd**2, _LARGEST_LOG))) for sd in (log_price.scale, epistemic_sd)]
        return pd.DataFrame(np.column_stack([mean, *sds, *map(_exp, log_price.bounds(level))]), index, COLUMNS)

    def score(self, posterior: Posterior, data: Data) -> pd.Series:
        return self._log_price(posterior, data)[1].scores(self.observed(data))

    def outcomes(self, data: Data) -> np.ndarray:
        return np.exp(self.observed(data))

    def pit(self, posterior: Posterior, data: Data) -> np.ndarray:
        log_price = self._log_price(posterior, data)[1]
        return stdtr(log_price.freedom, (self.observed(data) - log_price.centre) / log_price.scale)

    def baseline(self, train: Data, test: Data) -> Baseline:
        """Ridge regression, with the training residuals' sd as its interval."""
        from sklearn.linear_model import Ridge

        (x, y), (x_test, y_test) = self.plain_matrices(train, test)
        ridge = Ridge(tol=1e-8).fit(x, y)
        noise = np.full(len(y_test), scores.rmse(y, ridge.predict(x)))
        return Baseline("ridge", LogPrice(ridge.predict(x_test), noise, np.inf).scores(y_test))

    def _log_price(self, posterior: Posterior, data: Data) -> tuple[pd.Index, LogPrice, np.ndarray]:
        """With ν degrees of freedom, log sigma has variance 1 / 2ν, and a t has scale² ν / (ν − 2)."""
        index, centre, sd = self.predictor(posterior, data)
        log_sigma, log_sd = self.moments(posterior).scales["sigma"]
        normal = self.model.at(np.stack([centre, centre + sd]), np.exp(log_sigma - log_sd**2))
        (mean, above), noise = normal.loc[..., 0].numpy(), normal.scale[0, :, 0].numpy()
        freedom, epistemic_sd = max(0.5 / max(log_sd**2, 1e-12), 3), np.abs(above - mean)
        return index, LogPrice(mean, np.sqrt(noise**2 + epistemic_sd**2 * (1 - 2 / freedom)), freedom), epistemic_sd


def _exp(log: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(log, _LARGEST_LOG))
