"""Whether a fit's draws agree with the truth."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from benchmarks.generated.truth import LEVELS, Continuous, Discrete, Truth

MEAN_ERROR = 0.25
SD_ERROR = 0.2
PROBABILITY_FLOOR = 0.02  # Monte Carlo noise, in a class so rare that its indicator has almost no sd


@dataclass(frozen=True)
class Score:
    """One scalar. For heavy tails, the median stands for the mean and half the 16–84% range for the sd."""

    name: str
    summary: str
    mean_error: float
    sd_ratio: float = 1.0

    @property
    def wrong(self) -> bool:
        return self.mean_error > MEAN_ERROR or abs(self.sd_ratio - 1) > SD_ERROR


def judge(truth: Truth, draws: Mapping[str, np.ndarray]) -> list[Score]:
    """A score for each known scalar. One that the draws lack, or that is not finite, is infinitely wrong."""
    scores = []
    for site, scalars in truth.items():
        values = np.asarray(draws.get(site, np.empty((0, 0))), dtype=float)
        complete = values.size and values[0, 0].size == len(scalars)
        columns = values.reshape(-1, len(scalars)).T if complete else np.full((len(scalars), 1), np.nan)
        for name, scalar, column in zip(names(site, len(scalars)), scalars, columns, strict=True):
            if np.isnan(column).any():
                scores.append(Score(name, "missing", np.inf))
            else:
                scores.append((_discrete if isinstance(scalar, Discrete) else _continuous)(name, scalar, column))
    return scores


def names(site: str, size: int) -> list[str]:
    return [site] if size == 1 else [f"{site}[{k}]" for k in range(size)]


def describe(scalar: Continuous | Discrete) -> str:
    if isinstance(scalar, Discrete):
        return _probabilities(scalar.probs)
    return _interval(*_yardstick(scalar)) + (" (heavy)" if scalar.heavy else "")


def _yardstick(scalar: Continuous) -> tuple[float, float]:
    return _by_quantiles(*scalar.quantiles) if scalar.heavy else (scalar.mean, scalar.sd)


def _by_quantiles(low: float, median: float, high: float) -> tuple[float, float]:
    return median, (high - low) / 2


def _continuous(name: str, scalar: Continuous, draws: np.ndarray) -> Score:
    true_centre, true_spread = _yardstick(scalar)
    with np.errstate(all="ignore"):
        centre, spread = _by_quantiles(*np.quantile(draws, LEVELS)) if scalar.heavy else (draws.mean(), draws.std())
        errors = np.array([abs(centre - true_centre), spread]) / true_spread
    return Score(name, _interval(centre, spread), *np.where(np.isnan(errors), np.inf, errors).tolist())


def _discrete(name: str, scalar: Discrete, draws: np.ndarray) -> Score:
    probs = (draws[:, None] == np.arange(len(scalar.probs))).mean(0)
    sd = np.sqrt(np.maximum(scalar.probs * (1 - scalar.probs), (PROBABILITY_FLOOR / MEAN_ERROR) ** 2))
    return Score(name, _probabilities(probs), float(np.max(abs(probs - scalar.probs) / sd)))


def _interval(centre: float, spread: float) -> str:
    return f"{centre:.5g} ± {spread:.3g}"


def _probabilities(probs: np.ndarray) -> str:
    return " ".join(f"{each:.3f}" for each in probs)
