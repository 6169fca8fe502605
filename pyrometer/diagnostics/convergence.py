"""Whether Markov chains have mixed, by rank R-hat and effective sample sizes.

Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), "Rank-normalization, folding, and localization".
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.diagnostics.rank_statistics import rank_statistics
from pyrometer.diagnostics.screen import PARTS, worst_first
from pyrometer.diagnostics.spread import spread_noise
from pyrometer.threads import in_blocks

R_HAT_LIMIT = 1.01  # Vehtari et al.'s
FEWEST_DRAWS = 4  # each chain is split in two, and a half needs two draws


def labels(name: str, shape: tuple[int, ...]) -> list[str]:
    """`beta[0]`, `beta[1]`, ...: a name for each element of a site."""
    if not shape:
        return [name]
    return [f"{name}[{','.join(map(str, index))}]" for index in np.ndindex(*shape)]


def columns(draws: Mapping[str, np.ndarray]) -> tuple[list[str], np.ndarray]:
    """The label of every scalar in `draws`, and their values as (scalar, chain, draw)."""
    names = [label for name, values in draws.items() for label in labels(name, values.shape[2:])]
    flat = [each.reshape(*each.shape[:2], each[0, 0].size).transpose(2, 0, 1) for each in draws.values()]
    return names, np.concatenate(flat or [np.empty((0, 1, 1))], dtype=float)


def mixing(draws: Mapping[str, np.ndarray], superchains: int = 0) -> pd.DataFrame:
    """ess_bulk, ess_tail and r_hat for each scalar. A scalar that never varies has none.

    Many short chains, in `superchains` equal groups that each began at one point, get the nested R-hat of
    Margossian et al. (2024): the usual one stays above 1.01 on short chains, however right they are.
    """
    return _mixing(*columns(draws), superchains)


def _mixing(names: list[str], values: np.ndarray, superchains: int) -> pd.DataFrame:
    table = np.full((len(names), 3), np.nan)
    varies = (values != values[:, :1, :1]).any((1, 2))
    if varies.any() and values.shape[2] >= FEWEST_DRAWS * (1 + (values.shape[1] == 1)):
        values = values[varies]
        if values.shape[1] == 1:  # R-hat needs two chains, and a lone chain's halves serve
            half = values.shape[2] // 2
            values = values[..., : 2 * half].reshape(-1, 2, half)
        table[varies] = np.concatenate(in_blocks(partial(rank_statistics, superchains=superchains), values))
    return pd.DataFrame(table, index=names, columns=["ess_bulk", "ess_tail", "r_hat"])


def monte_carlo_error(draws: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """The standard errors of each scalar's mean and sd, and its autocorrelation at lag 1."""
    from arviz_stats.base import array_stats  # which takes as long to import as torch

    names, values = columns(draws)
    with np.errstate(divide="ignore", invalid="ignore"):
        # ArviZ's own error of an sd takes the mean's effective size, which for NUTS can be twice that of the squares.
        squares = np.square(values - values.mean((1, 2), keepdims=True))
        table = {"mcse_mean": array_stats.mcse(values), "mcse_sd": array_stats.mcse(squares) / (2 * values.std((1, 2)))}
        return pd.DataFrame(table | {"autocorrelation": array_stats.autocorr(values)[..., 1].mean(1)}, names)


def suspects(draws: Mapping[str, np.ndarray], most: int) -> dict[str, np.ndarray]:
    """The `most` scalars that are likeliest to have mixed worst, in that order; or all, if the chains are short."""
    names = [label for name, values in draws.items() for label in labels(name, values.shape[2:])]
    sites = [values.reshape(*values.shape[:2], -1) for values in draws.values() if values.size]
    places = [(values, index) for values in sites for index in range(values.shape[2])]
    chosen = worst_first(sites)[:most] if sites and sites[0].shape[1] >= PARTS * FEWEST_DRAWS else range(len(names))
    return {names[each]: places[each][0][..., places[each][1]] for each in chosen}


def mixing_and_spread(draws: Mapping[str, np.ndarray], superchains: int = 0) -> pd.DataFrame:
    """`mixing`, with each scalar's `spread_noise`."""
    names, values = columns(draws)
    return _mixing(names, values, superchains).assign(spread_noise=spread_noise(values))


def review_mixing(table: pd.DataFrame, ess: float, r_hat: float = R_HAT_LIMIT) -> Diagnostics:
    """Hold the worst scalar in a `mixing` table to the limits."""
    table = table.dropna(how="all", subset=["ess_bulk", "ess_tail", "r_hat"])
    if table.empty:
        return check(
            False, "mixing_unchecked", "Mixing could not be checked: the chains are too short, or never moved."
        )
    r_hats, sizes = table.r_hat.fillna(np.inf), table[["ess_bulk", "ess_tail"]].fillna(0)
    least = sizes.min(axis=1)
    figures = {"r_hat": r_hats.max(), "ess_bulk": sizes.ess_bulk.min(), "ess_tail": sizes.ess_tail.min()}
    found = (
        Diagnostics(figures={name: float(value) for name, value in figures.items()})
        + check(
            r_hats.max() <= r_hat,
            "r_hat",
            f"The chains disagree on {r_hats.idxmax()} (R-hat {r_hats.max():.3f}, limit {r_hat}). "
            "Take more draws; if that does not help, the posterior has separate modes or is not identified.",
        )
        + check(
            least.min() >= ess,
            "ess",
            f"{least.idxmin()} has only {least.min():.0f} effective draws, short of {ess:.0f}. Take more draws.",
        )
    )
    noise = table.get("spread_noise")
    if noise is None or not found.ok:
        return found
    return found + check(
        noise.max() <= 1,
        "spread_unsettled",
        f"The spread of {noise.idxmax()} is not pinned down, as a few stretches of draws decide it. Take more draws.",
    )
