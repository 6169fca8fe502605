"""Any Pyro guide, behind the interface of pyrometer's own."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.infer.autoguide import AutoGuide
from pyro.poutine.guide import GuideMessenger
from torch import Tensor

from pyrometer.density.joint import Joint, log_prob, sample_sites
from pyrometer.density.plates import rows
from pyrometer.density.score_function import Particle, scored, terms_of
from pyrometer.density.space import Space
from pyrometer.density.substitute import Substitute
from pyrometer.density.supports import unwrapped
from pyrometer.errors import InputError, Unsupported
from pyrometer.guides.base import Guide, Step
from pyrometer.guides.whitening import Mode


class PyroGuide(Guide):
    """Wraps a Pyro guide function, instance or class. A class is made with `options`.

    `elbo`, a Pyro ELBO object, replaces the built-in objective.
    """

    def __init__(self, model: Callable[..., Any], guide: Any, elbo: Any = None, **options: Any) -> None:
        super().__init__(model)
        self.given, self.elbo, self.options = [guide], elbo, options

    @property
    def wants_start(self) -> bool:
        """Whether it is one of Pyro's automatic guides that start where their first run of the model does."""
        kind = self.given[0] if isinstance(self.given[0], type) else type(self.given[0])
        return issubclass(kind, AutoGuide) and "init_loc_fn" not in self.options

    def require(self, space: Space) -> None:
        moving = [name for name, latent in space.latents.items() if latent.transform is None]
        if moving and "autoguide" in getattr(self.given[0], "__module__", ""):
            raise Unsupported(
                f"The support of {moving[0]!r} depends on another latent, and Pyro's automatic guides would fix it "
                "where it starts. Use normal, full_rank or nuts."
            )

    def build(self, modes: Sequence[Mode]) -> None:
        if isinstance(self.given[0], type):
            self.given[0] = self.given[0](self.models[0], **self.options)
        if self.wants_start:
            self._start_at(modes[0].loc)
        sites = {site["name"]: site for site in sample_sites(self._trace({}))}
        for name in self.space.latents:
            if name not in sites:
                raise InputError(f"The guide does not sample {name!r}, which is latent in the model.")
        if not set(self.space.discrete) <= set(sites):
            self.space.require_enumerable(instead="a guide that samples them")
        self.is_point = all(isinstance(unwrapped(site["fn"]), Delta) for site in sites.values())
        self.is_smooth = all(site["fn"].has_rsample for site in sites.values())

    def _start_at(self, loc: Tensor) -> None:
        """An instance has its `init_loc_fn` wrapped into its model already, so the values are set around that."""
        guide, model = self.given[0], self.given[0].model
        guide._model = (Substitute(self.space, loc, given=self.space.constrain(loc).values)(model),)
        try:
            self._trace({})
        finally:
            guide._model = (model,)

    def _trace(self, batches: Mapping[str, Tensor]) -> Any:
        with rows(batches):
            if isinstance(self.given[0], GuideMessenger):  # it runs the model too, observations and all
                self.space.run(self.given[0])
                return self.given[0].get_traces()[1]
            return self.space.run(poutine.trace(self.given[0]).get_trace)

    def _placed(self, trace: Any) -> Substitute:
        known = self.space.latents.keys() | self.space.discrete.keys()
        values = {site["name"]: site["value"] for site in sample_sites(trace) if site["name"] in known}
        return Substitute(self.space, torch.zeros(0, device=self.space.device), given=values)

    def propose(self, batches: Mapping[str, Tensor]) -> tuple[Substitute, Tensor]:
        trace = self._trace(batches)
        return self._placed(trace), Joint(trace).rest

    def objective(self, step: Step) -> Tensor:
        if self.elbo is not None:
            with rows(step.batches):
                return -self.space.run(partial(self.elbo.differentiable_loss, self.models[0], self.given[0]))
        return super().objective(step) if self.is_smooth else scored(lambda: self._particle(step))

    def _particle(self, step: Step) -> Particle:
        guide = self._trace(step.batches)
        with rows(step.batches):
            model = self.space.trace(self._placed(guide))
        joint, sites = Joint(model), list(sample_sites(guide))
        log_q = sum((log_prob(site) if site["fn"].has_rsample else log_prob(site).detach()).sum() for site in sites)
        elbo = joint.summed() - log_q
        scores = [(s["cond_indep_stack"], s["fn"].log_prob(s["value"])) for s in sites if not s["fn"].has_rsample]
        if joint.factors:  # summing out ties the rows' terms together
            return Particle(elbo, [((), elbo.detach())], scores)
        return Particle(elbo, terms_of(model) + terms_of(guide, -1), scores)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.given[0](*args, **kwargs)
