"""Stochastic variational inference that needs no tuning."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from pyrometer.data.records import stored
from pyrometer.diagnostics.agreement import TOLERANCE
from pyrometer.errors import InputError, unknown
from pyrometer.guides import GUIDES, Guide
from pyrometer.guides.arithmetic import Arithmetic
from pyrometer.guides.foreign import Foreign
from pyrometer.guides.frame import Frame
from pyrometer.guides.space import Space
from pyrometer.inference.approximation import Approximation
from pyrometer.inference.method import Context, Outcome, reseed
from pyrometer.inference.objective import Batches, BatchSize, Objective
from pyrometer.inference.problem import Problem
from pyrometer.inference.search import find_frames
from pyrometer.inference.target import RandomDensity, Target, backward, space_of
from pyrometer.inference.training import train
from pyrometer.inference.verdict import judge

_SEARCHED_ROWS = 200_000  # with mini-batches of more rows than this, the search sees a sample of them
_SEARCHED_PLAIN = 200  # latents; the search takes thousands of gradients, too many for a large untraced model


@stored("svi")
@dataclass(frozen=True)
class SVI:
    """Fit a guide by maximising the ELBO, then check it. `pyro.param`s in the model are learned with it.

    guide: a name, or any Pyro guide class, instance or function. An instance is left untrained.
    options: arguments for the guide's class, such as `{"components": 8}`.
    particles: draws a step; 8 by default, and fewer for a model that runs as plain Python.
    steps: the most steps to take. By default it stops on convergence, within a budget.
    rate: Adam's first rate, in the start's standard deviations.
    batch_size: rows a step, or a number for each plate by name.
    init, init_scale: start at these values of the sites with this sd, in place of searching for a start.
        `rate` is then measured in `init_unit`.
    patient: hold the rate through plateaus until 60% of `steps`, for an ELBO too noisy to show a slow climb.
    loss: a Pyro ELBO object, to train a Pyro guide with.
    monitor: called with the guide at the start and after each window. If it returns scores, the best window is
        kept, and training stops once they have long stopped rising.
    check: False skips the comparison with a reference, and the fit is then not `ok`. "reweighting" allows
        no short NUTS run.
    tolerance: the error of the means, in sds, and the relative error of the sds, that the check allows.
    checkpoint: a file to which progress is saved, and from which a rerun resumes.
    distributed: average gradients over the ranks that `torchrun` started.
    """

    guide: Any = "normal"
    options: Mapping[str, Any] | None = None
    particles: int | None = None
    steps: int | None = None
    rate: float | None = None
    batch_size: BatchSize = None
    init: Mapping[str, Tensor] | None = None
    init_scale: float | None = None
    init_unit: float = 1.0
    patient: bool = False
    loss: Any = None
    monitor: Callable[[Guide], float | None] | None = None
    check: bool | Literal["reweighting"] = True
    tolerance: float = TOLERANCE
    checkpoint: str | None = None
    distributed: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.guide, str) and self.guide not in GUIDES:
            raise unknown("guide", self.guide, GUIDES)
        for name in ("particles", "steps", "rate", "init_scale", "init_unit", "tolerance"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float | np.number) and value > 0):
                raise InputError(f"{name} must be a number above 0, not {value!r}.")

    @property
    def name(self) -> str:
        if isinstance(self.guide, str) or self.guide is None:
            return self.guide or "svi"
        return getattr(self.guide, "__name__", type(self.guide).__name__)

    def run(self, problem: Problem, context: Context) -> Outcome:
        moved = problem.to(context.device)
        own = isinstance(self.guide, str | Guide) or (isinstance(self.guide, type) and issubclass(self.guide, Guide))
        space = space_of(moved, context, wide=own)
        guide = self._guide(space, moved)
        guide.require(space)
        batches = Batches(space, self.batch_size)
        target, frames = self._start(guide, space, batches, context)
        with backward(space):
            guide.setup(space, frames)
        if self.monitor:
            with torch.no_grad(), Arithmetic(space.widening):
                self.monitor(guide)
        reseed(context.seed + 1, context.device)  # a Pyro guide draws while it sets itself up, on first use only
        objective = Objective(guide, batches, self.particles, context)
        vector, found = train(self, objective, searched=bool(target and frames))
        with objective.borrowed(vector):
            with backward(space):
                found += guide.finish()
            posterior = Approximation(objective, vector)
            began = perf_counter()
            reusable = target if target and not space.found.params and not target.batches else None
            if "interrupted" not in found.codes:
                found += judge(self, problem, posterior, reusable, frames)
        engine = objective.estimate
        tier = "pyro" if context.engine == "pyro" else engine.tier
        return Outcome(posterior, found, tier, engine.reason, posterior.params, perf_counter() - began)

    def _guide(self, space: Space, problem: Problem) -> Guide:
        guide = GUIDES[self.guide] if isinstance(self.guide, str) else self.guide
        if isinstance(self.guide, str) and space.found.params and not (space.size or space.discrete):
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
        return Foreign(space.model, guide, self.loss, **self.options or {})

    def _start(
        self, guide: Guide, space: Space, batches: Batches, context: Context
    ) -> tuple[Target | None, list[Frame]]:
        if self.init is not None or self.init_scale is not None:
            return None, [_given_frame(space, self.init or {}, self.init_scale or 0.1, self.init_unit)]
        if (isinstance(guide, Foreign) and not guide.wants_start) or not space.size or space.enumeration_fault():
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
        return target, find_frames(target, thorough=guide.multimodal)


def _given_frame(space: Space, init: Mapping[str, Tensor], scale: float, unit: float) -> Frame:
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
    return Frame(space.unconstrain(values).detach(), torch.full_like(centre, unit), shrink=scale / unit)
