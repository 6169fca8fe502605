"""What a guide's draws say of the ELBO and the evidence, as importance samples."""

import numpy as np
import torch
from pyro.ops.stats import fit_generalized_pareto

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
    ratios = np.exp(np.maximum(log_ratios - log_ratios.max(), -700))
    figures = {"log_evidence": float(log_ratios.max() + np.log(ratios.mean())), "k_hat": 0.0}
    if log_ratios.max() - np.median(log_ratios) < 0.01:  # an exact fit: there is no tail, only rounding
        return ratios / ratios.sum(), figures
    order = log_ratios.argsort()[-int(min(len(log_ratios) / 5, 3 * len(log_ratios) ** 0.5)) - 1 :]
    if len(np.unique(log_ratios[order].round(9))) < len(order) / 10:  # as over few discrete states: they have a bound
        return ratios / ratios.sum(), figures
    cutoff, tail = ratios[order[0]], order[1:]
    try:
        k_hat, scale = fit_generalized_pareto(torch.from_numpy(ratios[tail] - cutoff))
    except ZeroDivisionError:  # so much of the tail has underflowed that a few draws hold all the weight
        return ratios / ratios.sum(), figures | {"k_hat": np.inf}
    with np.errstate(all="ignore"):
        quantiles = scale * np.expm1(-k_hat * np.log1p(-np.arange(0.5, len(tail)) / len(tail))) / k_hat
    ratios[tail] = np.minimum(cutoff + quantiles, 1) if np.isfinite(quantiles).all() else ratios[tail]
    return ratios / ratios.sum(), figures | {"k_hat": k_hat}
