"""Customers in, membership probabilities out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import logsumexp

from pyrometer.data.columns import names
from pyrometer.data.encoder import UNSEEN, Encoded, Encoder
from pyrometer.data.records import stored
from pyrometer.data.splits import Split, split_at_random
from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.diagnostics.scores import elpd
from pyrometer.errors import InputError
from pyrometer.inference.posterior import Draws, Posterior, Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.scenario import Baseline, Scenario
from pyrometer.models.restatement import Values, departures, refusal
from pyrometer.models.segments import model
from pyrometer.models.segments.labels import relabelled
from pyrometer.models.segments.simulate import simulate
from pyrometer.models.summaries import once

MOST_LEVELS = 50
_FINEST_GRAIN = 0.02  # in sds
_DRAWS = 500
_CHUNK = 2_000_000  # log densities held at once


@stored("segments")
@dataclass(frozen=True, eq=False)
class Segments(Scenario):
    """Customer segments, with each customer's probability of being in each.

    segments: how many there are. Every column not in `ignore` describes the customers.
    """

    name = "segments"

    segments: int = 2
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    priors: Mapping[str, Any] | None = None
    encoder: Encoder = field(default=Encoder((), (), {}), repr=False)
    grain: np.ndarray = field(default_factory=lambda: np.zeros(0), repr=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.segments, int | np.integer) and self.segments >= 2):
            raise InputError(f"segments is a count of 2 or more, not {self.segments!r}.")

    def simulate(self, seed: int) -> Problem:
        return self.encode(simulate(seed))

    def split(self, data: pd.DataFrame, share: float, seed: int) -> Split:
        return split_at_random(data, share, seed)

    def encode(self, data: pd.DataFrame) -> Problem:
        encoder = Encoder.learn(data, self.ignore, self.categorical)
        if flags := [number.name for number in encoder.numbers if _two_valued(number.read(data))]:
            encoder = Encoder.learn(data, self.ignore, [*names(self.categorical), *flags])  # no Gaussian fits them
        if not encoder.numbers:
            raise InputError("segments needs at least one column of numbers that vary, and the table has none.")
        if len(data) < 2 * self.segments:
            raise InputError(f"{len(data)} rows are too few for {self.segments} segments. Ask for fewer.")
        if wide := [category for category in encoder.categories if len(category.levels) > MOST_LEVELS]:
            raise InputError(
                f"Column {wide[0].name!r} has {len(wide[0].levels):,} levels; the limit is {MOST_LEVELS}. "
                "Ignore it, or merge its levels."
            )
        rows = encoder.encode(data)
        steps = [np.diff(np.unique(values[~np.isnan(values)])).min() for values in rows.numbers.T]
        grain = np.maximum(np.array(steps) / np.sqrt(12), _FINEST_GRAIN)
        learned = replace(self, encoder=encoder, grain=grain)
        return Problem.of(learned, data, model.mixture, *learned._arguments(rows))

    def _arguments(self, rows: Encoded) -> tuple[Any, ...]:
        answers = {
            category.name: (torch.tensor(codes), len(category.levels))
            for category, codes in zip(self.encoder.categories, rows.codes.T, strict=True)
        }
        tensors = map(torch.tensor, (np.nan_to_num(rows.numbers), ~np.isnan(rows.numbers), self.grain))
        return *tensors, answers, self.segments

    def aligned(self, posterior: Posterior) -> Posterior:
        draws = posterior.draws()
        return Draws(relabelled(draws, draws["means"], self._sites()))

    def identified(self, draws: Sites) -> Sites:
        return relabelled({site: draws[site] for site in self._sites()}, draws["means"], self._sites())

    def review(self, posterior: Posterior) -> Diagnostics:
        return Diagnostics(notes=self.encoder.notes())

    def profiles(self, posterior: Posterior) -> pd.DataFrame:
        """Each segment's share of the customers, and its average in each column's own units."""
        draws = self._draws(posterior)
        means = zip(self.encoder.numbers, draws["means"].mean(0).T, strict=True)
        table = pd.DataFrame({number.name: number.original(mean) for number, mean in means})
        table.insert(0, "(share)", draws["shares"].mean(0))
        return table.rename_axis("segment")

    def predict(self, posterior: Posterior, data: pd.DataFrame, level: float) -> pd.DataFrame:
        """The likeliest `segment`, and the probability of each as `segment_0`, `segment_1` and so on.

        `mean`, `epistemic_sd`, `lower` and `upper` are about the probability of the likeliest.
        """
        parts = []
        for joint in self._log_joints(posterior, data):
            chances = np.exp(joint - joint.max(2, keepdims=True))
            chances /= chances.sum(2, keepdims=True)
            mean = chances.mean(0)
            top = chances[:, np.arange(len(mean)), mean.argmax(1)]
            best, bounds = mean.max(1), np.quantile(top, [0.5 - level / 2, 0.5 + level / 2], axis=0)
            parts.append(np.column_stack([best, np.sqrt(best * (1 - best).clip(0)), top.std(0), *bounds, mean]))
        table = np.vstack(parts)
        labels = ["mean", "sd", "epistemic_sd", "lower", "upper", *(f"segment_{k}" for k in range(self.segments))]
        return pd.DataFrame(table, data.index, labels).assign(segment=table[:, 5:].argmax(1))

    def score(self, posterior: Posterior, data: pd.DataFrame) -> pd.Series:
        """`elpd` is the log predictive density of a row, with its numbers in sds."""
        total = sum(elpd(logsumexp(joint, 2)) * joint.shape[1] for joint in self._log_joints(posterior, data))
        return pd.Series({"elpd": total / len(data)})

    def baseline(self, train: pd.DataFrame, test: pd.DataFrame) -> Baseline | None:
        """The maximum-likelihood mixture, where every column is a number and no cell is empty."""
        from sklearn.mixture import GaussianMixture

        seen, unseen = (self.encoder.encode(table).numbers for table in (train, test))
        if self.encoder.categories or np.isnan(seen).any() or np.isnan(unseen).any():
            return None
        fitted = GaussianMixture(self.segments, covariance_type="diag", max_iter=1000, n_init=3, random_state=0)
        return Baseline("em", pd.Series({"elpd": fitted.fit(seen).score(unseen)}))

    def _sites(self) -> list[str]:
        return ["shares", "means", "spreads", *(f"{each.name}.tastes" for each in self.encoder.categories)]

    def _draws(self, posterior: Posterior) -> Sites:
        return {site: posterior.pooled(site, _DRAWS) for site in self._sites()}

    def _log_joints(self, posterior: Posterior, data: pd.DataFrame) -> Iterator[np.ndarray]:
        draws, rows = self._draws(posterior), self.encoder.encode(data)
        if departed := once(posterior, "departures", self._departures):
            raise refusal("Prediction, which is for Gaussian and categorical columns,", departed)
        step = _CHUNK // draws["means"].size + 1
        return (reduce(np.add, self._terms(draws, rows[at : at + step]).values()) for at in range(0, len(rows), step))

    def _terms(self, draws: Sites, rows: Encoded) -> Sites:
        """Each site's term of log p(row, segment) as (draw, row, segment), without empty cells and unseen levels."""
        variance = (draws["spreads"] ** 2 + self.grain**2)[:, None]
        distance = np.square(rows.numbers[:, None] - draws["means"][:, None]) / variance
        terms = {"numbers": -np.nansum(distance + np.log(2 * np.pi * variance), 3) / 2}
        terms["segment"] = np.broadcast_to(np.log(draws["shares"])[:, None], terms["numbers"].shape)
        for category, codes in zip(self.encoder.categories, rows.codes.T, strict=True):
            tastes = draws[f"{category.name}.tastes"][:, :, codes].swapaxes(1, 2)
            terms[f"{category.name}.answer"] = np.log(tastes) * (codes != UNSEEN)[:, None]
        return terms

    def _departures(self) -> list[str]:
        """The customers' sites at which `_terms` is not the model's density."""
        numbers = np.random.default_rng(0).standard_normal((8, len(self.grain)))
        rows = Encoded(numbers, np.zeros((8, len(self.encoder.categories)), int))

        def restated(at: Values) -> Values:
            terms = self._terms({site: at[site][None].numpy() for site in self._sites()}, rows)
            return {site: torch.tensor(term[0, range(8), at["segment"].numpy()]) for site, term in terms.items()}

        return sorted({*departures(restated, model.mixture, *self._arguments(rows))} - {*self._sites()})


def _two_valued(values: np.ndarray) -> bool:
    return len(np.unique(values[~np.isnan(values)])) <= 2
