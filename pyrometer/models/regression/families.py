"""The likelihood as a function of the linear predictor η, for any family that the Pyro model observes.

Nothing here knows a family. The model is run on one blank row with η for its intercept, so that the link and the
distribution are its own, and derivatives come from that distribution's `log_prob` by autograd.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import torch
from numpy.polynomial.hermite_e import hermegauss
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch.distributions import Distribution, Normal, transform_to

from pyrometer.errors import InputError
from pyrometer.inference.state.turns import turn
from pyrometer.models.regression.terms.formula import Formula

TARGET, OTHERS = "(target)", "(others)"
_NODES, _WEIGHTS = hermegauss(5)  # the usual probit shortcut, in place of quadrature, overstates rare events
_WEIGHTS /= _WEIGHTS.sum()
_CHUNK = 16_384  # rows, whose nodes then stay in the cache


def tensor(values: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(values, float, order="C", copy=None))


def refusal(reason: str) -> InputError:
    return InputError(
        f"This scenario cannot follow its model, as {reason}. "
        "Undo the edit, or fit the model by itself: pyrometer.fit(pyrometer.Problem(model, x, y))."
    )


@dataclass(eq=False)
class _Recorder(Messenger):
    values: Mapping[str, Any]
    target: torch.Tensor
    sites: dict[str, Any]

    def _process_message(self, site: Any) -> None:
        site["stop"] = True
        if site["type"] == "param":
            raise refusal(f"predictions would not see its parameter {site['name']!r}")
        if site["type"] == "sample" and not (site_is_subsample(site) or site["infer"].get("_deterministic")):
            self.sites[TARGET if site["value"] is self.target else site["name"]] = site
            if site["name"] in self.values:
                site["value"] = torch.as_tensor(self.values[site["name"]], dtype=torch.float64)
            elif site["value"] is None:
                free = tensor(self.values.get(OTHERS, 0)).expand(site["fn"].shape())
                site["value"] = transform_to(site["fn"].support)(free)


@dataclass(frozen=True, eq=False)
class Likelihood:
    """p(y | η, sigma) in a Pyro `program` with the terms of `formula`. Expectations are over a normal η."""

    program: Callable[..., None]
    family: type[Distribution]
    formula: Formula

    @property
    def noisy(self) -> bool:
        """Whether it is Gaussian: its own quadratic, with a `sigma` to learn."""
        return self.family is Normal

    def sites(self, values: Mapping[str, Any], x: np.ndarray, y: np.ndarray, **terms: Any) -> dict[str, Any]:
        """The program's sites at `values`, with the rest at `values[OTHERS]` (or 0) in their unconstrained space."""
        with turn(), pyro.validation_enabled(False), _Recorder(values, tensor(y), {}) as recorder:
            self.program(tensor(x), recorder.target, tensor(self.formula.centre), tensor(self.formula.unit), **terms)
        if TARGET not in recorder.sites:
            raise refusal("no site observes the target as it is given")
        return recorder.sites

    def at(self, predictor: Any, noise: float = 1.0) -> Any:
        """The distribution of the target, with `predictor`'s shape and then a last axis of one."""
        blank = np.zeros((1, self.formula.sizes.get("beta", 0)))
        return self.sites({"intercept": predictor[..., None], "sigma": noise}, blank, np.zeros(1))[TARGET]["fn"]

    def mean(self, predictor: np.ndarray) -> np.ndarray:
        return self.at(predictor).mean[..., 0].numpy()

    def log_prob(self, y: np.ndarray, predictor: Any, noise: float) -> torch.Tensor:
        return self.at(predictor, noise).log_prob(torch.tensor(y[:, None], dtype=torch.float64))[..., 0]

    def squares(self, y: np.ndarray, predictor: np.ndarray) -> float:
        """The residual sum of squares, in the units of `sigma`."""
        return float(np.square((y - self.mean(predictor)) / self.at(predictor[:1]).stddev.item()).sum())

    def loss(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: float) -> float:
        """−Σ E log p."""
        parts = self._quadrature(y, mean, variance)
        return -sum(float(weights @ self.log_prob(own, points, noise).sum(1).numpy()) for own, points, weights in parts)

    def derivatives(
        self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: float, third: bool = False
    ) -> np.ndarray:
        """For each row, with ℓ = log p: the gradient E ℓ′, the curvature −E ℓ″, and if `third`, E (ℓ‴ / ℓ″)²."""
        parts = []
        with torch.inference_mode(False), torch.enable_grad():
            for own, points, weights in self._quadrature(y, mean, variance):
                predictor = torch.from_numpy(points).requires_grad_()
                found = [self.log_prob(own, predictor, noise)]
                for order in range(2 + third):  # rows are independent, so the sum's gradient is each row's own
                    found += torch.autograd.grad(found[-1].sum(), predictor, create_graph=order < 1 + third)
                first, second, *rest = (each.detach().numpy() for each in found[1:])
                curvature = (-second).clip(1e-300)
                parts.append([weights @ each for each in (first, curvature, *((t / curvature) ** 2 for t in rest))])
        return np.hstack(parts)

    def _quadrature(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> list[tuple[np.ndarray, ...]]:
        """By chunk: the targets, η as (node, row), and the nodes' weights. For a Normal the mean alone will do."""
        nodes, weights = (np.zeros(1), np.ones(1)) if self.noisy or not variance.any() else (_NODES, _WEIGHTS)
        points, size = mean + nodes[:, None] * np.sqrt(variance), _CHUNK * len(_NODES) // len(nodes)
        return [(y[i : i + size], points[:, i : i + size], weights) for i in range(0, len(y), size)]
