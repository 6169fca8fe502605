"""What a guide's draws say of the ELBO and the evidence, as importance samples."""

import numpy as np
from arviz_stats.base import array_stats
from scipy.special import logsumexp, softmax

_FEWEST = 200  # draws from which to fit a Pareto tail


def elbo_parts(log_joint: np.ndarray, log_prior: np.ndarray, log_q: np.ndarray) -> dict[str, float]:
    """The ELBO with its standard error, as expected_log_joint + entropy, and as fit - kl_to_prior."""
    with np.errstate(invalid="ignore", over="ignore"):
        parts = {
            "elbo": np.mean(log_joint - log_q),
            "elbo_error": np.std(log_joint - log_q) / np.sqrt(len(log_q)),
            "expected_log_joint": np.mean(log_joint),
            "entropy": -np.mean(log_q),
            "fit": np.mean(log_joint - log_prior),
            "kl_to_prior": np.mean(log_q - log_prior),
        }
    return {name: float(value) for name, value in parts.items()}


def smoothed(log_ratios: np.ndarray) -> tuple[np.ndarray | None, dict[str, float]]:
    """Pareto-smoothed weights (Vehtari et al. 2024), with k_hat and the log evidence. None from too few draws."""
    log_ratios = np.where(np.isnan(log_ratios), -np.inf, log_ratios)
    if len(log_ratios) < _FEWEST or not np.isfinite(np.median(log_ratios)) or np.isposinf(log_ratios).any():
        return None, {}
    figures = {"log_evidence": float(logsumexp(log_ratios) - np.log(len(log_ratios)))}
    if log_ratios.max() - np.median(log_ratios) < 0.01:  # an exact fit: there is no tail, only rounding
        return softmax(log_ratios), figures | {"k_hat": 0.0}
    tail = np.sort(log_ratios)[-int(min(len(log_ratios) / 5, 3 * len(log_ratios) ** 0.5)) - 1 :]
    if len(np.unique(tail.round(9))) < len(tail) / 10:  # as over few discrete states: the weights have a bound
        return softmax(log_ratios), figures | {"k_hat": 0.0}
    with np.errstate(all="ignore"):
        log_weights, k_hat = array_stats.psislw(-np.maximum(log_ratios - log_ratios.max(), -700))
    return softmax(log_weights), figures | {"k_hat": float(k_hat)}
