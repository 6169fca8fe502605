"""Counts of customers in, retention rates out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats
from scipy.special import betaincc

from pyrometer.data.columns import as_numbers, as_yes_no, column, find_column, has_column, refuse
from pyrometer.data.encoder import UNSEEN, Category
from pyrometer.data.records import stored
from pyrometer.data.splits import Split, split_at_random
from pyrometer.data.tables import read_table
from pyrometer.diagnostics import scores
from pyrometer.errors import InputError, unknown
from pyrometer.inference.fit import Fit
from pyrometer.inference.method import Context
from pyrometer.inference.posterior import Posterior
from pyrometer.inference.problem import Problem
from pyrometer.inference.runner import run
from pyrometer.inference.scenario import Baseline, Scenario
from pyrometer.models.retention.model import cohorts, one_rate
from pyrometer.models.retention.simulate import simulate

Rates = Callable[[int], np.ndarray]  # from a cohort's position to draws of its rate
FEWEST_TO_SPLIT = 10  # rows
_DRAWS = 4000


@stored("retention")
@dataclass(frozen=True, eq=False)
class Retention(Scenario):
    """A retention rate from counts, with cohorts partly pooled.

    target: how many stayed, or yes/no if each row is one customer.
    trials: how many there were. Left out, the column `customers` if there is one.
    cohort: rows with the same value share a rate. Left out, the column `cohort` if there is one.
    """

    name = "retention"

    target: str = "retained"
    trials: str | None = None
    cohort: str | None = None
    priors: Mapping[str, Any] | None = None
    known: Category | None = field(default=None, repr=False)
    totals: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)), repr=False)  # customers and retained

    def read(self, source: Any) -> pd.DataFrame:
        return read_table(source)

    def simulate(self, seed: int) -> Problem:
        return self.encode(simulate(seed))

    def split(self, data: pd.DataFrame, share: float, seed: int) -> Split | None:
        return split_at_random(data, share, seed) if len(data) >= FEWEST_TO_SPLIT else None

    def encode(self, data: pd.DataFrame) -> Problem:
        cohort = self.cohort or ("cohort" if has_column(data, "cohort") else None)
        known = Category(str(find_column(data, cohort))) if cohort else None
        return replace(self, known=known, totals=np.zeros((2, 0)))._with(data)

    def update(self, fit: Fit, data: pd.DataFrame, context: Context) -> Fit:
        """Exact, since each cohort's totals say all that its rows do."""
        return replace(run(self._with(data), fit.method, context), problem=None)

    def predict(self, posterior: Posterior, data: pd.DataFrame, level: float) -> pd.DataFrame:
        """The rate of each row's cohort. `sd` is that of whether one customer stays."""
        distinct, inverse = np.unique(self._codes(data), return_inverse=True)
        lines = []
        for code in distinct:
            rates = self._rates(posterior, code)
            mean = rates.mean()
            bounds = np.quantile(rates, [0.5 - level / 2, 0.5 + level / 2])
            lines.append([mean, np.sqrt(mean * (1 - mean)), rates.std(), *bounds])
        return pd.DataFrame(np.array(lines)[inverse], data.index, ["mean", "sd", "epistemic_sd", "lower", "upper"])

    def chance_above(self, posterior: Posterior, threshold: float, cohort: object = None) -> float:
        """The probability that the overall rate, or one cohort's, is above `threshold`."""
        code = UNSEEN
        if cohort is not None:
            code = self.known.read(pd.DataFrame({self.known.name: [cohort]}))[0] if self.known else UNSEEN
            if code == UNSEEN:
                raise unknown("cohort", cohort, self.known.levels if self.known else ())
        if cohort is None or not self._pooled:
            return float((posterior.pooled("rate") > threshold).mean())
        return float(betaincc(*self._betas(posterior, code), threshold).mean())

    def score(self, posterior: Posterior, data: pd.DataFrame) -> pd.Series:
        return _scores(*self._cases(data), lambda code: self._rates(posterior, code))

    def outcomes(self, data: pd.DataFrame) -> np.ndarray:
        """The share of each row's customers who stayed."""
        customers, retained = self._counts(data)
        return retained / np.where(customers > 0, customers, np.nan)

    def pit(self, posterior: Posterior, data: pd.DataFrame) -> np.ndarray:
        return _checks(*self._cases(data), lambda code: self._rates(posterior, code))[2]

    def baseline(self, train: pd.DataFrame, test: pd.DataFrame) -> Baseline:
        """Each cohort's own share, or everyone's for a new cohort, with half a customer added each way."""
        customers, retained = np.column_stack([self.totals, self.totals.sum(1)])
        shares = (retained + 0.5) / (customers + 1)
        return Baseline("raw share", _scores(*self._cases(test), lambda code: shares[[code]]))

    @property
    def _pooled(self) -> bool:
        return self.totals.shape[1] > 1

    def _with(self, data: pd.DataFrame) -> Problem:
        known, codes = self.known.grow(data) if self.known else (None, self._codes(data))
        size = len(known.levels) if known else 1
        totals = np.stack([np.bincount(codes, each, size) for each in self._counts(data)])
        totals[:, : self.totals.shape[1]] += self.totals
        scenario = replace(self, known=known, totals=totals)
        return Problem.of(scenario, data, cohorts if scenario._pooled else one_rate, *map(torch.tensor, totals))

    def _codes(self, data: pd.DataFrame) -> np.ndarray:
        return self.known.read(data) if self.known else np.zeros(len(data), int)

    def _counts(self, data: pd.DataFrame) -> np.ndarray:
        """(2, row): the customers, and how many of them stayed."""
        stayed = column(data, self.target)
        if not self.trials and not has_column(data, "customers"):
            try:
                return np.stack([np.ones(len(data)), as_yes_no(stayed)])
            except InputError as error:
                raise InputError(f"{error} If these are counts, name the column of totals with trials=.") from None
        both = column(data, self.trials or "customers"), stayed
        counts = np.stack([as_numbers(cells) for cells in both])
        for cells, count in zip(both, counts, strict=True):
            refuse(cells, (count < 0) | (count % 1 > 0), "which is not a count", "Give a whole number, 0 or more.")
        refuse(stayed, counts[1] > counts[0], f"which is more than its {both[0].name!r}", "Are the two swapped?")
        return counts

    def _cases(self, data: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        counts = self._counts(data)
        if not counts[0].any():
            raise InputError("There are no customers in these rows, so there is nothing to score.")
        return self._codes(data)[counts[0] > 0], counts[:, counts[0] > 0]

    def _betas(self, posterior: Posterior, code: int) -> tuple[np.ndarray, np.ndarray]:
        """For each draw, the parameters of the Beta that one cohort's rate has."""
        rate, concentration = (posterior.pooled(site, _DRAWS) for site in ("rate", "concentration"))
        customers, retained = (0, 0) if code == UNSEEN else self.totals[:, code]
        return rate * concentration + retained, (1 - rate) * concentration + customers - retained

    def _rates(self, posterior: Posterior, code: int) -> np.ndarray:
        if not self._pooled:
            return posterior.pooled("rate", _DRAWS)
        return np.random.default_rng(0).beta(*(np.resize(each, _DRAWS) for each in self._betas(posterior, code)))


def _checks(codes: np.ndarray, counts: np.ndarray, rates: Rates) -> tuple[np.ndarray, ...]:
    """Each row's predicted share, log predictive probability and randomised PIT."""
    cases, inverse = np.unique(np.vstack([codes, counts]), axis=1, return_inverse=True)
    lines = []
    for code, customers, retained in cases.T:
        draws = rates(int(code))
        below, exactly = (
            stats.binom.cdf(retained - 1, customers, draws),
            stats.binom.logpmf(retained, customers, draws),
        )
        lines.append([draws.mean(), scores.elpd(exactly[:, None]), below.mean()])
    share, log_chance, below = np.array(lines)[inverse.ravel()].T
    return share, log_chance, below + np.random.default_rng(0).random(len(codes)) * np.exp(log_chance)


def _scores(codes: np.ndarray, counts: np.ndarray, rates: Rates) -> pd.Series:
    share, log_chance, pit = _checks(codes, counts, rates)
    inside = float(np.mean(np.abs(pit - 0.5) <= 0.45))
    return pd.Series({"elpd": log_chance.mean(), "rmse": scores.rmse(counts[1] / counts[0], share), "coverage": inside})
