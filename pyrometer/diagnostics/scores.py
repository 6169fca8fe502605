"""Scores of predictions against what happened, on plain arrays. Draws are (draw, row)."""

import numpy as np
import scipy


def rmse(observed: np.ndarray, predicted: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(np.asarray(observed) - np.asarray(predicted)))))


def coverage(observed: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> float:
    """The share of rows inside their interval."""
    return float(np.mean((lower <= observed) & (observed <= upper)))


def elpd(log_likelihood: np.ndarray) -> float:
    """The log predictive density of a row, log mean over draws of p(y | draw), averaged over the rows."""
    return float(np.mean(scipy.special.logsumexp(log_likelihood, axis=0) - np.log(len(log_likelihood))))


def auc(observed: np.ndarray, score: np.ndarray) -> float:
    """The chance that a yes outscores a no, with ties as half. NaN unless there are both."""
    yes = np.asarray(observed) == 1
    pairs = float(yes.sum()) * float((~yes).sum())
    if not pairs:
        return float("nan")
    return float((scipy.stats.rankdata(score)[yes] - np.arange(1, yes.sum() + 1)).sum() / pairs)


def log_loss(observed: np.ndarray, probability: np.ndarray) -> float:
    given = np.where(np.asarray(observed) == 1, probability, 1 - np.asarray(probability))
    return float(-np.mean(np.log(np.maximum(given, np.finfo(float).eps))))


def reliability(observed: np.ndarray, probability: np.ndarray, bins: int = 10) -> tuple[np.ndarray, ...]:
    """Mean probability, observed rate and count, in each occupied one of `bins` equal parts of [0, 1]."""
    which = np.minimum((np.asarray(probability) * bins).astype(int), bins - 1)
    counts = np.bincount(which)
    used = counts > 0
    predicted, happened = (np.bincount(which, each)[used] / counts[used] for each in (probability, observed))
    return predicted, happened, counts[used]


def calibration_error(observed: np.ndarray, probability: np.ndarray, bins: int = 10) -> float:
    """The expected calibration error: the gap between probability and rate in a row's bin, on average."""
    predicted, happened, counts = reliability(observed, probability, bins)
    return float(np.average(np.abs(predicted - happened), weights=counts))


def pit(observed: np.ndarray, draws: np.ndarray, seed: int = 0) -> np.ndarray:
    """Each row's rank among its predictive draws, with ties broken at random: uniform if calibrated."""
    below, tied = (draws < observed).sum(0), (draws == observed).sum(0)
    return (below + np.random.default_rng(seed).random(below.shape) * (tied + 1)) / (len(draws) + 1)


def pit_yes_no(observed: np.ndarray, probability: np.ndarray, seed: int = 0) -> np.ndarray:
    """The randomised probability integral transform of yes/no outcomes (Czado, Gneiting and Held 2009)."""
    within = np.random.default_rng(seed).random(len(observed))
    return np.where(observed == 1, 1 - within * probability, within * (1 - probability))
