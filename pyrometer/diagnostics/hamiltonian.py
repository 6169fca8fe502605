"""The checks of any Hamiltonian sampler: divergences, and E-BFMI (Betancourt 2016)."""

import numpy as np

from pyrometer.diagnostics.findings import Diagnostics, check

_MOST_DIVERGENT = 0.004  # a share of the mass that, away from the tails, moves no moment by 1%
_MOST_DIVERGENT_KURTOSIS = 0.025  # twice what that share of a Gaussian's draws holds
_LEAST_BFMI = 0.3  # Betancourt's, for each chain


def review_divergences(diverging: np.ndarray, positions: np.ndarray | None = None) -> Diagnostics:
    """`diverging` is shaped (chain, draw), and `positions` (chain, draw, size).

    A few divergences do no harm, unless they lie far out in a tail. They then mark where it was cut off.
    """
    count, in_tails = int(diverging.sum()), 0.0
    if count > 1 and positions is not None:
        sample = positions[:, :: 1 + positions.size // 4_000_000]
        with np.errstate(all="ignore"):
            fourths = ((positions[diverging] - sample.mean((0, 1))) / sample.std((0, 1))) ** 4
        # Less the greatest, or among many latents one would always have a stray draw.
        in_tails = np.nan_to_num(fourths.sum(0) - fourths.max(0)).max() / diverging.size
    return Diagnostics(figures={"divergences": count}) + check(
        diverging.mean() <= _MOST_DIVERGENT and in_tails <= _MOST_DIVERGENT_KURTOSIS,
        "divergences",
        f"{count} of {diverging.size} trajectories diverged, so part of the posterior may be missed. "
        "Tighten the priors on scales, or reparameterise.",
    )


def review_energy(diverging: np.ndarray, energy: np.ndarray | None, positions: np.ndarray | None = None) -> Diagnostics:
    """Divergences, and whether every chain moves freely between energies, which are shaped (chain, draw)."""
    found = review_divergences(diverging, positions)
    if energy is None or energy.shape[1] < 20:
        return found
    with np.errstate(divide="ignore", invalid="ignore"):
        least = float((np.square(np.diff(energy)).mean(1) / energy.var(1, ddof=1)).min())
    return (
        found
        + Diagnostics(figures={"e_bfmi": least})
        + check(
            least >= _LEAST_BFMI,
            "e_bfmi",
            f"E-BFMI is {least:.2f} in the worst chain, under {_LEAST_BFMI}: it is slow to reach the posterior's "
            "tails. Give heavy-tailed priors lighter tails, or reparameterise.",
        )
    )
