"""The checks of any Hamiltonian sampler: divergences, and E-BFMI (Betancourt 2016)."""

import numpy as np
from arviz_stats.base import array_stats

from pyrometer.diagnostics.findings import Diagnostics, check

MOST_DIVERGENT = 0.004
_LEAST_BFMI = 0.3


def review_energy(diverging: np.ndarray, energy: np.ndarray | None) -> Diagnostics:
    """Both arrays are shaped (chain, draw)."""
    count = int(diverging.sum())
    found = Diagnostics(figures={"divergences": count}) + check(
        diverging.mean() <= MOST_DIVERGENT,
        "divergences",
        f"{count} of {diverging.size} trajectories diverged, so part of the posterior may be missed. "
        "Tighten the priors on scales, reparameterise, or raise target_accept.",
    )
    if energy is None or energy.shape[1] < 20:
        return found
    with np.errstate(divide="ignore", invalid="ignore"):
        bfmi = array_stats.bfmi(energy)
    return (
        found
        + Diagnostics(figures={"e_bfmi": float(bfmi.min())})
        + check(
            bfmi.min() >= _LEAST_BFMI,
            "e_bfmi",
            f"E-BFMI is {bfmi.min():.2f} in the worst chain, under {_LEAST_BFMI}: it is slow to reach the posterior's "
            "tails. Give heavy-tailed priors lighter tails, or reparameterise.",
        )
    )
