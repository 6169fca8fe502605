"""Encoded rows as the Pyro model takes them, and the user's priors as Newton's method does."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.linalg import block_diag
from scipy.special import ndtr
from torch.distributions import Independent, LogNormal, Normal

from pyrometer.data.encoder import Encoded
from pyrometer.models.regression.evidence import Given, Prior
from pyrometer.models.regression.layout import Layout, slices
from pyrometer.models.regression.model import Design, Levels


def design(prior: Prior, rows: Encoded, gaussian: bool) -> Design:
    layout, evidence = prior.layout, prior.evidence
    basis = sparse.hstack([sparse.csr_array((len(rows), 0)), *(each.basis(rows) for each in layout.curves)], "csr")
    loadings = block_diag(np.zeros((0, 0)), *(curve.loadings for curve in layout.curves))
    if gaussian:  # the engine folds such a likelihood's rows, at a cost that depends only on the number of columns
        basis, loadings = basis @ loadings, np.eye(loadings.shape[1])
    else:
        used = np.flatnonzero(basis.sum(0))  # much of a surface has no rows near it
        basis, loadings = basis[:, used].toarray(), loadings[used]
    roughness = [evidence.scales[curve.name] for curve in layout.curves for _ in range(curve.size)]
    curvatures = {site: np.diag(evidence.curvature)[part] for site, part in slices(evidence.joint).items()}
    curvatures |= {site: each[1] for site, each in evidence.apart.items()}
    levels = {}
    for effect in layout.effects:
        scale, (index, value) = evidence.scales[effect.name], effect.locate(rows)
        strength = curvatures[effect.site].clip(0) * scale**2  # of a level's own rows, against its prior
        levels[effect.name] = Levels(
            len(strength),
            torch.tensor(index),
            None if effect.slope_on is None else _tensor(value),
            None if effect.sampled else _tensor(scale),
            _tensor(strength / (1 + strength)),
        )
    return Design(
        _tensor(layout.centre),
        _tensor(layout.unit),
        _tensor(layout.features(rows)),
        layout.spreads,
        _tensor(basis),
        _tensor(loadings),
        _tensor(roughness),
        levels,
    )


def unmatched(priors: Mapping[str, Any] | None, layout: Layout) -> list[str]:
    """The sites whose priors a Gaussian cannot hold: all but Normals on weights and LogNormals on levels' scales."""
    families: dict[str, type] = dict.fromkeys(layout.sizes, Normal)
    families |= {f"{effect.name}.scale": LogNormal for effect in layout.effects}
    return [
        site
        for site, prior in (priors or {}).items()
        if not isinstance(prior.base_dist if isinstance(prior, Independent) else prior, families.get(site, ()))
    ]


def matched(priors: Mapping[str, Any] | None, layout: Layout) -> Given:
    """The normal with each prior's median and central 68%. For a scale, that of its log."""
    given = {}
    for site, prior in (priors or {}).items():
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            draws = prior.sample([10_000]).numpy(force=True).astype(float)
        draws = draws.reshape(len(draws), -1) if site in layout.sizes else np.log(draws.ravel().clip(1e-300))
        low, median, high = np.quantile(draws, ndtr([-1, 0, 1]), axis=0)
        given[site] = median, np.maximum((high - low) / 2, 1e-9)
    return given


def _tensor(values: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(values, float, order="C", copy=None))
