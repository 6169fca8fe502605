"""One ELBO for every system's guides, on fixed draws."""

from typing import Any

import numpy as np
import pyro
import torch

import pyrometer as pmr
from benchmarks.race.pyro_models import LDA, VAE
from pyrometer.inference.method import Context
from pyrometer.inference.target.density import Target, space_of


class GaussianElbo:
    """Of a Gaussian over the unconstrained latents, in float64."""

    def __init__(self, problem: pmr.Problem) -> None:
        self.target = Target(space_of(problem, Context()), Context())
        self.target.starts(8)
        size = self.target.size
        half = torch.randn(max(size + 8, 512 * (size < 100)), size, generator=torch.Generator().manual_seed(0)).double()
        half = torch.linalg.qr(half).Q * len(half) ** 0.5  # with exact second moments, a Gaussian target has no noise
        self.noise, self.size = torch.cat([half, -half]), size

    def __call__(self, fitted: dict[str, Any]) -> float:
        loc, factor = torch.tensor(fitted["loc"]).double(), torch.tensor(fitted["factor"]).double()
        factor = factor.diag() if factor.ndim == 1 else factor
        order = np.concatenate([fitted["places"][site] for site in self.target.space.spans])
        density = self.target((loc + self.noise @ factor.T)[:, order]).log_density.mean()
        return float((density + torch.linalg.slogdet(factor)[1]).nan_to_num(-torch.inf))


class OwnElbo:
    """Of a model's own guide, on all the rows, by Pyro."""

    def __init__(self, problem: pmr.Problem) -> None:
        self.pair = VAE(batch=None) if isinstance(problem.model.__self__, VAE) else LDA()
        self.args, self.size = problem.args, space_of(problem, Context()).size

    def __call__(self, fitted: dict[str, np.ndarray]) -> float:
        params = {key: torch.tensor(value).float() for key, value in fitted.items()}
        with pyro.get_param_store().scope(), pyro.validation_enabled(False), torch.no_grad():
            if isinstance(self.pair, VAE):
                self.pair.load_state_dict(params)
            else:
                for key, value in params.items():
                    pyro.param(key, value)
            pyro.set_rng_seed(0)
            loss = pyro.infer.Trace_ELBO(num_particles=16).loss(self.pair.model, self.pair.guide, *self.args)
        return -loss if np.isfinite(loss) else -np.inf
