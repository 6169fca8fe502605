"""A mixture of Gaussians."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyrometer.density.substitute import Substitute
from pyrometer.errors import InputError
from pyrometer.guides.base import AUXILIARY, Guide, Step
from pyrometer.guides.full_rank import Gaussian
from pyrometer.guides.whitening import Mode

_CORRELATED_UP_TO = 40  # beyond this many latents, components keep the correlations that they start with


class Mixture(Guide):
    """q(x) = Σ wₖ N(x | mₖ, Σₖ), with a component started in each mode that the search found.

    The ELBO is Σ wₖ Eₖ[log p - log q], and each component has particles of its own, so the gradients of the
    weights are exact and all others pathwise (Morningstar et al. 2021). Under Pyro's `Trace_ELBO` the weights get
    score-function gradients instead, so prefer `guide.loss`. It cannot find a mode that no start leads to.

    Left out, `components` is 4, or 8 if more than 4 modes were found.
    """

    multimodal = True

    def __init__(self, model: Callable[..., Any], components: int | None = None) -> None:
        super().__init__(model)
        if components is not None and components < 1:
            raise InputError(f"components must be at least 1, not {components!r}.")
        self.asked = components

    def blind_modes(self) -> list[Mode]:
        """Along each coordinate, components are spaced evenly over the prior's centre ± 4, in random order."""
        [mode], count = super().blind_modes(), self.asked or 4
        order = torch.rand(count, self.space.size).argsort(0)
        spread = self.space.flat(lambda latent: latent.spread)
        return [replace(mode, loc=mode.loc + spread * 8 * ((k + 0.5) / count - 0.5), shrink=0.5) for k in order]

    def build(self, modes: Sequence[Mode]) -> None:
        self.strata = self.asked or (4 if len(modes) <= 4 else 8)
        modes, size = modes[: self.strata], self.space.size
        homes = torch.arange(self.strata) % len(modes)
        self.components = [Gaussian(modes[home], size <= _CORRELATED_UP_TO) for home in homes]
        self.registered = nn.ModuleList(self.components)
        for each in self.components[len(modes) :]:  # components that share a mode must differ, to part ways
            each.shift.data += 0.5 * each.mode.shrink * torch.randn(size) / size**0.5
        masses = torch.tensor([modes[home].elbo - modes[0].elbo for home in homes], dtype=torch.float64)
        self.logits = nn.Parameter(masses.clamp(min=-5) - homes.bincount()[homes].log())

    def _draw_from(self, component: Tensor) -> tuple[Tensor, Tensor]:
        noise = torch.randn_like(self.components[0].shift)
        flat = torch.stack([each.mode(each.whitened(noise)) for each in self.components]).index_select(0, component)[0]
        densities = [each.log_density(each.mode.whitened(flat)) for each in self.components]
        return flat, (torch.stack(densities) + self.logits.detach().log_softmax(0)).logsumexp(0)

    def draw(self) -> tuple[Tensor, Tensor]:
        return self._draw_from(self.logits.softmax(0).multinomial(1))

    def objective(self, step: Step) -> Tensor:
        component = step.particle.long().reshape(1) % self.strata
        flat, log_q = self._draw_from(component)
        elbo = self.space.log_density(Substitute(self.space, flat), step.batches) - log_q
        return self.strata * self.logits.softmax(0).index_select(0, component)[0] * elbo

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        self._enter(*args, **kwargs)
        weights = dist.Categorical(logits=self.logits)
        self.chosen = iter(pyro.sample("_component", weights, infer=AUXILIARY).reshape(-1, 1))
        return super().forward(*args, **kwargs)

    def sample_sites(self) -> tuple[dict[str, Tensor], Tensor]:
        component = next(self.chosen)
        flat, log_q = self._draw_from(component)
        substitute = self.space.constrain(flat)
        counted = self.logits.detach().log_softmax(0)[component][0]  # Pyro has added the component's own density
        return substitute.values, log_q - substitute.log_jacobian - counted
