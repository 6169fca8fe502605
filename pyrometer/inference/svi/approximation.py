"""A posterior given by a trained guide."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace

import numpy as np
import pyro
import torch
from torch import Tensor

from pyrometer.data.records import stored
from pyrometer.guides import GUIDES
from pyrometer.guides.amortized import Amortized
from pyrometer.guides.normal import Normal
from pyrometer.inference import budgets
from pyrometer.inference.engine import Batched
from pyrometer.inference.posterior import Draws, Posterior, Sites
from pyrometer.inference.state.turns import turn
from pyrometer.inference.svi.elbo import Objective
from pyrometer.inference.target.density import in_blocks, kept_sites

_DRAWS, _FEWEST_DRAWS = 4000, 100  # Stan's default, and what a 90% interval needs
TERMS, FLAT = " terms", " flat"  # keys that no site is likely to have


@stored("encoded")
@dataclass(frozen=True)
class AmortizedDraws(Draws):
    """An amortized guide's draws, with the encoder that infers new rows' latents from the `observed` sites."""

    encoder: Mapping[str, Tensor] = field(default_factory=dict)
    observed: tuple[str, ...] = ()


class Approximation(Posterior):
    """Draws are made on first use: 4,000 of them, or 16,000 of up to three numbers.

    A large model gets as many as make ten million numbers, and at least 100.
    """

    def __init__(self, objective: Objective, vector: Tensor) -> None:
        self.objective, self.vector, self.guide = objective, vector, objective.guide
        self.space, self.store = self.guide.space, pyro.get_param_store().get_state()
        self.wanted, self.notes = kept_sites(self.space)
        size = self.space.size + sum(site["value"].numel() for site in self.space.discrete.values())
        size += sum(self.space.prototype.deterministic[name].numel() for name in self.wanted)
        self.count = int(np.clip(budgets.GUIDE_VALUES // max(size, 1), _FEWEST_DRAWS, _DRAWS * (4 if size <= 3 else 1)))
        self._draws: Sites | None = None
        with self.active():
            self.params = objective.params()

    @contextmanager
    def active(self, stream: int = 2) -> Iterator[None]:
        """Inside, the guide and the model have their trained parameters, and the generator is seeded."""
        context = self.objective.context
        with (
            replace(context, seed=context.seed + stream).isolated(),
            pyro.get_param_store().scope(self.store),
            self.objective.borrowed(self.vector),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield

    def sample(
        self, one: Callable[[], dict[str, Tensor]], count: int, stream: int, strict: bool = False
    ) -> dict[str, Tensor]:
        """`count` results of `one`, on the engine."""
        engine = "plain" if self.objective.estimate.tier == "plain" and self.space.size > 1000 else None
        with self.active(stream):
            numbers = torch.zeros(count, 1, device=self.space.device)
            return in_blocks(
                Batched(lambda _: one(), engine or self.objective.context.for_checks().engine, strict),
                numbers,
                budgets.GUIDE_VALUES // self.count,
            )

    def sites(self) -> dict[str, Tensor]:
        """One draw of every site."""
        return self.space.complete(self.space.resolve(self.guide.propose({})[0]).values, self.wanted)

    def settle(self) -> Sites:
        """One draw, after which no change to the model or its data can reach the others.

        They are all made now if that runs the user's code.
        """
        latents = self.space.latents
        runs_model = self.wanted or self.space.discrete or any(each.transform is None for each in latents.values())
        is_ours = type(self.guide) in GUIDES.values()
        if runs_model or not latents or not is_ours or self._draws is not None:
            return self.draws()
        for name, latent in latents.items():  # a support's bounds may be the user's tensors
            latents[name] = replace(latent, transform=deepcopy(latent.transform))
        with self.active():
            return as_chain({name: value[None] for name, value in self.sites().items()})

    def adopt(self, drawn: dict[str, Tensor]) -> None:
        """Take these as its draws, which spares compiling for them. A draw at which the model raised is NaN."""
        if self.count >= _DRAWS and not any(each.isnan().any() for each in drawn.values()):
            self._draws = as_chain(drawn)

    def draws(self) -> Sites:
        if self._draws is not None:
            return self._draws
        with turn():
            return self._drawn()

    def _drawn(self) -> Sites:
        if not (self.space.latents or self.space.discrete or self.wanted):
            return {}
        if self._draws is None:
            drawn = self.sample(self.sites, self.count, stream=2, strict=True)
            large = self.count < _DRAWS and all(each.dtype == torch.float32 for each in self.space.latents.values())
            self._draws = as_chain({n: v.float() if large and v.is_floating_point() else v for n, v in drawn.items()})
        return self._draws

    def moments(self, site: str) -> tuple[np.ndarray, np.ndarray]:
        latent = self.space.latents.get(site)
        if type(self.guide) is Normal and latent and latent.unbounded:
            with self.active():
                loc, scale = (
                    each[self.space.spans[site]].reshape(latent.shape) for each in (self.guide.loc, self.guide.scale)
                )
            return loc.numpy(force=True), scale.numpy(force=True)
        return super().moments(site)

    def storable(self) -> Posterior:
        if isinstance(self.guide, Amortized):
            with self.active():
                return AmortizedDraws(
                    self.draws(), encoder=self.guide.encoder(), observed=tuple(self.space.prototype.observed)
                )
        exact = {name: self.moments(name) for name, latent in self.space.latents.items() if latent.unbounded}
        return Draws(self.draws(), exact if type(self.guide) is Normal else {})


def as_chain(drawn: dict[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: values.numpy(force=True)[None] for name, values in drawn.items()}
