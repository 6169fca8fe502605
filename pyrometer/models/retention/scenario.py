"""Counts of customers in, retention rates out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from scipy.special import betainc, betaincc, betaln, logsumexp, xlog1py, xlogy

from pyrometer.data.columns import as_numbers, as_yes_no, column, find_column, has_column, refuse
from pyrometer.data.encoder import UNSEEN, Category
from pyrometer.data.records import stored
from pyrometer.data.splits import Split, split_at_random
from pyrometer.diagnostics import scores
from pyrometer.errors import InputError, unknown
from pyrometer.inference.fit import Fit
from pyrometer.inference.method import Context
from pyrometer.inference.posterior import Posterior
from pyrometer.inference.problem import Problem
from pyrometer.inference.runner import run
from pyrometer.inference.scenario import Baseline, Scenario
from pyrometer.models.restatement import Values, departures, refusal
from pyrometer.models.retention import model
from pyrometer.models.retention.simulate import simulate
from pyrometer.models.summaries import once

Rates = Callable[[np.ndarray], np.ndarray]  # from cohorts' totals, as (2, cohort), to their rates, as (cohort, draw)
FEWEST_TO_SPLIT = 10  # rows
_DRAWS = 4000
_STRIDE = 16  # one sorted draw in so many gives a monotone function's mean, to within 0.002 of its range
_CHUNK = 64  # cohorts whose draws are held at once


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

        def summary(totals: np.ndarray) -> np.ndarray:
            rates = np.sort(self._rates(posterior, totals))  # sorted, they give up their quantiles sooner
            mean, bounds = rates.mean(1), np.quantile(rates, [0.5 - level / 2, 0.5 + level / 2], axis=1)
            return np.column_stack([mean, np.sqrt(mean * (1 - mean)), rates.std(1), *bounds])

        table = _by_distinct(summary, self._totals(self._codes(data)))
        return pd.DataFrame(table, data.index, ["mean", "sd", "epistemic_sd", "lower", "upper"])

    def chance_above(self, posterior: Posterior, threshold: float, cohort: object = None) -> float:
        """The probability that the overall rate, or one cohort's, is above `threshold`."""
        code = UNSEEN
        if cohort is not None:
            code = self.known.read(pd.DataFrame({self.known.name: [cohort]}))[0] if self.known else UNSEEN
            if code == UNSEEN:
                raise unknown("cohort", cohort, self.known.levels if self.known else ())
        self._require_conjugate(posterior)
        if cohort is None or not self._pooled:
            return float((posterior.pooled("rate") > threshold).mean())
        return float(betaincc(*_betas(posterior, self._totals(np.array([code]))), threshold).mean())

    def score(self, posterior: Posterior, data: pd.DataFrame) -> pd.Series:
        return _scores(self._cases(data), partial(self._rates, posterior))

    def outcomes(self, data: pd.DataFrame) -> np.ndarray:
        """The share of each row's customers who stayed."""
        customers, retained = self._counts(data)
        return retained / np.where(customers > 0, customers, np.nan)

    def pit(self, posterior: Posterior, data: pd.DataFrame) -> np.ndarray:
        return _checks(self._cases(data), partial(self._rates, posterior))[2]

    def baseline(self, train: pd.DataFrame, test: pd.DataFrame) -> Baseline:
        """Each cohort's own share, or everyone's for a new cohort, with half a customer added each way."""

        def shares(totals: np.ndarray) -> np.ndarray:
            customers, retained = np.where(totals[0] > 0, totals, self.totals.sum(1, keepdims=True))
            return ((retained + 0.5) / (customers + 1))[:, None]

        return Baseline("raw share", _scores(self._cases(test), shares))

    @property
    def _pooled(self) -> bool:
        return self.totals.shape[1] > 1

    @property
    def _model(self) -> Callable[..., None]:
        return model.cohorts if self._pooled else model.one_rate

    def _require_conjugate(self, posterior: Posterior) -> None:
        """Cohorts' rates and their scores are Beta and binomial formulas, which hold under any priors."""
        customers = torch.arange(1, 200, 20).double()

        def restated(at: Values) -> dict[str, Any]:
            if not self._pooled:
                return {"retained": dist.Binomial(customers, at["rate"])}
            return {"retained": dist.BetaBinomial(*_beta(at["rate"], at["concentration"], 0, 0), customers)}

        if "retained" in once(posterior, "departures", lambda: departures(restated, self._model, customers)):
            raise refusal("A cohort's rate, which is for binomial counts,", ["retained"])

    def _with(self, data: pd.DataFrame) -> Problem:
        known, codes = self.known.grow(data) if self.known else (None, self._codes(data))
        size = len(known.levels) if known else 1
        totals = np.stack([np.bincount(codes, each, size) for each in self._counts(data)])
        totals[:, : self.totals.shape[1]] += self.totals
        scenario = replace(self, known=known, totals=totals)
        return Problem.of(scenario, data, scenario._model, *map(torch.tensor, totals))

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

    def _totals(self, codes: np.ndarray) -> np.ndarray:
        """(2, row): the training totals of each row's cohort, which are all that its rate depends on."""
        return self.totals[:, codes] * (codes != UNSEEN)

    def _cases(self, data: pd.DataFrame) -> np.ndarray:
        """(4, row): the totals of its cohort and then its own counts, for each row that has customers."""
        counts = self._counts(data)
        if not counts[0].any():
            raise InputError("There are no customers in these rows, so there is nothing to score.")
        return np.vstack([self._totals(self._codes(data)), counts])[:, counts[0] > 0]

    def _rates(self, posterior: Posterior, totals: np.ndarray) -> np.ndarray:
        """Each cohort's draws start from one seed, so that they do not depend on what else is asked for."""
        self._require_conjugate(posterior)
        if not self._pooled:
            return np.tile(posterior.pooled("rate", _DRAWS).astype(float), (totals.shape[1], 1))
        stayed, left = _betas(posterior, totals)
        draws = np.arange(_DRAWS) % stayed.shape[1]
        return np.array([np.random.default_rng(0).beta(a[draws], b[draws]) for a, b in zip(stayed, left, strict=True)])


def _betas(posterior: Posterior, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The parameters of the Beta that each cohort's rate has, as (cohort, draw)."""
    rate, concentration = (posterior.pooled(site, _DRAWS) for site in ("rate", "concentration"))
    return _beta(rate, concentration, *totals[..., None])


def _beta(rate: Any, concentration: Any, customers: Any, retained: Any) -> tuple[Any, Any]:
    return rate * concentration + retained, (1 - rate) * concentration + customers - retained


def _by_distinct(answer: Callable[[np.ndarray], np.ndarray], cases: np.ndarray) -> np.ndarray:
    """A line of `answer` for each column of `cases`, worked out once for equal columns."""
    inverse = pd.DataFrame(cases.T).groupby(list(range(len(cases)))).ngroup().to_numpy()
    distinct = cases[:, np.unique(inverse, return_index=True)[1]]
    return np.vstack([answer(distinct[:, at : at + _CHUNK]) for at in range(0, distinct.shape[1], _CHUNK)])[inverse]


def _checks(cases: np.ndarray, rates: Rates) -> tuple[np.ndarray, ...]:
    """Each row's predicted share, log predictive probability and randomised PIT."""

    def binomial(cases: np.ndarray) -> np.ndarray:
        draws, (customers, retained) = rates(cases[:2]), cases[2:, :, None]
        left = customers - retained
        ways = -np.log1p(customers) - betaln(retained + 1, left + 1)
        log_chance = logsumexp(ways + xlogy(retained, draws) + xlog1py(left, -draws), 1) - np.log(draws.shape[1])
        spaced = np.sort(draws)[:, (draws.shape[1] - 1) % _STRIDE // 2 :: _STRIDE]
        below = np.where(retained > 0, betainc(left + 1, np.maximum(retained, 1), 1 - spaced), 0)
        return np.column_stack([draws.mean(1), log_chance, below.mean(1)])

    share, log_chance, below = _by_distinct(binomial, cases).T
    return share, log_chance, below + np.random.default_rng(0).random(len(share)) * np.exp(log_chance)


def _scores(cases: np.ndarray, rates: Rates) -> pd.Series:
    share, log_chance, pit = _checks(cases, rates)
    inside = float(np.mean(np.abs(pit - 0.5) <= 0.45))
    return pd.Series({"elpd": log_chance.mean(), "rmse": scores.rmse(cases[3] / cases[2], share), "coverage": inside})
