"""Running a model forward, with its learned parameters and given values of its sites."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from pyrometer.density.arithmetic import Arithmetic, Noted
from pyrometer.density.joint import Site, is_deterministic, is_reparameterised
from pyrometer.density.plates import handed, rows
from pyrometer.density.space import is_widened
from pyrometer.density.supports import own_dtype, unwrapped
from pyrometer.errors import InputError
from pyrometer.inference.engine import Batched, Layout
from pyrometer.inference.method import Context
from pyrometer.inference.posterior import Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.target.density import in_blocks

Choice = Callable[[Site], Tensor | None]  # a random site's value; None leaves the site as it is


@dataclass(frozen=True)
class Forward:
    """A problem, and the way in which it runs.

    widened: under mixed arithmetic, as a small model is fitted. double: whether given values stay in float64.
    batches: the plates whose data is one batch, and its length.
    """

    problem: Problem
    params: Sites
    widened: bool = False
    double: bool = False
    absorbing: bool = False
    batches: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def that_runs(
        cls, problem: Problem, params: Sites, context: Context, values: Mapping[str, Tensor], choice: Choice
    ) -> tuple["Forward", dict[str, Site]]:
        """The first way in which the model runs under `choice`, and its sites then."""
        small = is_widened([each.numel() for each in values.values()])
        ways = [(False, problem.is_double), (False, not problem.is_double)]
        ways.insert(0 if small and not problem.scenario else 2, (True, True))
        failures = []
        for widened, double in ways:
            forward, plates = cls(problem, params, widened, double, context.absorbing), dict[str, Any]()
            for _ in range(2):
                try:
                    return forward, forward(choice, plates)
                except InputError:
                    raise
                except Exception as error:
                    failures.append((widened, error))
                forward = replace(forward, batches={name: asked for name, (_, asked) in plates.items() if asked})
                if not forward.batches:
                    break
        raise next(error for widened, error in failures if not widened)

    def __call__(self, choice: Choice, plates: dict[str, Any] | None = None) -> dict[str, Site]:
        """The sample sites of one run. `plates` gains each plate's size, and the subsample size that it asked for."""
        arithmetic = Arithmetic("mixed" if self.widened else "none", self.absorbing)
        with rows() as met, handed(self.batches), _Chosen(self, choice, met) as chosen, Noted(arithmetic):
            try:
                with arithmetic if self.widened or self.absorbing else nullcontext():
                    self.problem()
            finally:
                if plates is not None:
                    plates.update(met)
        return chosen.sites


def is_random(site: Site) -> bool:
    """Whether the site is a latent or an observation, and not a factor or a function of other sites."""
    computed = is_deterministic(site) or is_reparameterised(site)
    return not (computed or isinstance(unwrapped(site["fn"]), dist.Unit | dist.Delta))


def shape_of(site: Site) -> torch.Size:
    """The shape of a draw, which may be known only from the observations' own."""
    shape = site["fn"].shape()
    try:
        return torch.Size(np.broadcast_shapes(shape, np.shape(site["value"]))) if site["is_observed"] else shape
    except ValueError:  # the model holds its training targets, as under `pyro.condition`
        return shape


class _Chosen(Messenger):
    def __init__(self, forward: Forward, choice: Choice, plates: Mapping[str, tuple[int, int | None]]) -> None:
        super().__init__()
        self.forward, self.choice, self.plates = forward, choice, plates
        self.sites: dict[str, Site] = {}
        self.lent: dict[nn.Parameter, Tensor] = {}

    def __exit__(self, *error: Any) -> None:
        for parameter, data in self.lent.items():
            parameter.data = data
        super().__exit__(*error)

    def _pyro_param(self, site: Site) -> None:
        if site["name"] in self.forward.params:
            site["value"] = torch.as_tensor(self.forward.params[site["name"]], device=self.forward.problem.device)
            module_own, constraint = site["args"][-1], site["kwargs"].get("constraint")
            if isinstance(module_own, nn.Parameter) and constraint in (None, dist.constraints.real):
                self.lent.setdefault(module_own, module_own.data)  # a module reads its own, whatever is returned
                module_own.data, site["value"] = site["value"].to(module_own), module_own

    def _pyro_sample(self, site: Site) -> None:
        if site_is_subsample(site) or not is_random(site):
            return
        if site["is_observed"] and any(self.plates.get(each.name, (0, 0))[1] for each in site["cond_indep_stack"]):
            np.broadcast_shapes(site["fn"].shape(), np.shape(site["value"]))  # raises if the data is one batch
        site["given"] = site["value"] if site["is_observed"] else None
        value = self.choice(site)
        if value is not None and value.is_floating_point():
            value = value.double() if self.forward.widened else value
            value = value if self.forward.double else value.to(own_dtype(site["fn"]))
        site["value"] = site["value"] if value is None else value

    def _pyro_post_sample(self, site: Site) -> None:
        if not site_is_subsample(site):
            self.sites[site["name"]] = site


def first_draw(draws: Sites, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.as_tensor(np.array(each[0, 0]), device=device) for name, each in draws.items()}


def over_draws(
    one: Callable[[dict[str, Tensor]], dict[str, Tensor]], draws: Sites, count: int, size: int, context: Context
) -> Sites:
    """`one(values)`, whose results have this `size`, for each draw; or `count` times, if there are no draws."""
    chains, count = next(iter(draws.values())).shape[:2] if draws else (1, count)
    values = {
        name: torch.as_tensor(np.array(each), device=context.device).flatten(0, 1) for name, each in draws.items()
    }
    # The engine takes a row that starts with NaN for idle, and needs rows that are not empty.
    values = {"": torch.zeros(chains * count, device=context.device)} | values
    layout = Layout.of(values, leading=1)
    batched = Batched(lambda row: one(layout.unpack(row)), context.for_checks().engine, strict=True)
    results = in_blocks(batched, layout.pack(values, leading=1), size)
    return {name: each.reshape(chains, count, *each.shape[1:]).numpy(force=True) for name, each in results.items()}
