"""Stochastic variational inference that needs no tuning."""

from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter

import torch
from torch import Tensor

from pyrometer.data.records import stored
from pyrometer.density.arithmetic import Arithmetic
from pyrometer.density.space import Space
from pyrometer.errors import InputError, unknown
from pyrometer.guides import GUIDES, Guide
from pyrometer.guides.pyro_guide import PyroGuide
from pyrometer.guides.whitening import Mode
from pyrometer.inference.method import Context, Outcome, reseed
from pyrometer.inference.problem import Problem
from pyrometer.inference.svi.approximation import Approximation
from pyrometer.inference.svi.elbo import MiniBatches, Objective
from pyrometer.inference.svi.settings import Settings
from pyrometer.inference.svi.training import train
from pyrometer.inference.svi.verdict import judge
from pyrometer.inference.target.density import RandomDensity, Target, backward, space_of
from pyrometer.inference.target.search import find_modes

_SEARCHED_ROWS = 200_000  # with mini-batches of more rows than this, the search sees a sample of them
_SEARCHED_PLAIN = 200  # latents; the search takes thousands of gradients, too many for a large untraced model


@stored("svi")
@dataclass(frozen=True)
class SVI(Settings):
    """Maximise the ELBO, E_q[log p(x, y) - log q(x)], by pathwise gradients (Kucukelbir et al. 2017), then check q.

    `pyro.param`s in the model are learned with it. Its options are those of `Settings`. It is only as good as the
    guide's family, and the verdict says how good that is.
    """

    def run(self, problem: Problem, context: Context) -> Outcome:
        moved = problem.to(context.device)
        own = isinstance(self.guide, str | Guide) or (isinstance(self.guide, type) and issubclass(self.guide, Guide))
        space = space_of(moved, context, wide=own)
        guide = self._guide(space, moved)
        guide.require(space)
        batches = MiniBatches(space, self.batch_size)
        target, modes = self._start(guide, space, batches, context)
        with backward(space):
            guide.setup(space, modes)
        if self.monitor:
            with torch.no_grad(), Arithmetic(space.widening):
                self.monitor(guide)
        reseed(context.seed + 1, context.device)  # a Pyro guide draws while it sets itself up, on first use only
        objective = Objective(guide, batches, self.particles, context)
        vector, found = train(self, objective, searched=bool(target and modes))
        with objective.borrowed(vector):
            with backward(space):
                found += guide.finish()
            posterior = Approximation(objective, vector)
            began = perf_counter()
            reusable = target if target and not space.prototype.params and not target.batches else None
            if "interrupted" not in found.codes:
                found += judge(self, problem, posterior, reusable, modes)
        engine = objective.estimate
        tier = "pyro" if context.engine == "pyro" else engine.tier
        return Outcome(posterior, found, tier, engine.reason, posterior.params, perf_counter() - began)

    def _guide(self, space: Space, problem: Problem) -> Guide:
        guide = GUIDES[self.guide] if isinstance(self.guide, str) else self.guide
        if isinstance(self.guide, str) and space.prototype.params and not (space.size or space.discrete):
            guide = GUIDES["map"]  # there is nothing to spread
        if not callable(guide):
            raise InputError(f"guide must be a name, or a Pyro guide class, instance or function, not {guide!r}.")
        if isinstance(guide, Guide):
            return guide.untrained(space.model)
        try:
            if isinstance(guide, type) and issubclass(guide, Guide):
                return guide(space.model, **self.options or {})
        except TypeError as error:
            raise InputError(f"The options do not suit the {self.name} guide: {error}") from None
        guide = problem.mover(guide) if problem.mover else guide  # it may share modules with the model
        return PyroGuide(space.model, guide, self.loss, **self.options or {})

    def _start(
        self, guide: Guide, space: Space, batches: MiniBatches, context: Context
    ) -> tuple[Target | None, list[Mode]]:
        if self.init is not None or self.init_scale is not None:
            return None, [_given_frame(space, self.init or {}, self.init_scale or 0.1, self.init_unit)]
        if (isinstance(guide, PyroGuide) and not guide.wants_start) or not space.size or space.enumeration_fault():
            return None, []
        large = [name for name in batches.sizes if space.plates[name][0] > _SEARCHED_ROWS]
        sample = {name: torch.randperm(space.plates[name][0], device=space.device)[:_SEARCHED_ROWS] for name in large}
        target = Target(space, context.for_checks(), recentre=True, batches=sample)
        try:
            target.starts(8)
        except RandomDensity:
            return None, []
        if target.evaluate.tier == "plain" and space.size > _SEARCHED_PLAIN:
            return target, []
        return target, find_modes(target, thorough=guide.multimodal)


def _given_frame(space: Space, init: Mapping[str, Tensor], scale: float, unit: float) -> Mode:
    """Sites without a given value start within `scale` of their priors' centres."""
    for name in init:
        if name not in space.latents:
            raise unknown("site", name, space.latents)
    centre = space.flat(lambda latent: latent.centre)
    values = space.constrain(centre + scale * torch.randn_like(centre)).values
    for name, given in init.items():
        try:
            values[name] = torch.as_tensor(given).to(values[name]).expand_as(values[name])
        except RuntimeError:
            raise InputError(f"init for {name!r} must fit the site's shape, {tuple(values[name].shape)}.") from None
    return Mode(space.unconstrain(values).detach(), torch.full_like(centre, unit), shrink=scale / unit)
