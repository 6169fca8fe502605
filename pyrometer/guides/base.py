"""What every guide shares."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import count
from math import log, pi
from typing import Any, ClassVar, NamedTuple, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyrometer.density.joint import Joint
from pyrometer.density.plates import rows
from pyrometer.density.space import Space
from pyrometer.density.substitute import Substitute
from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.errors import Unsupported
from pyrometer.guides.whitening import Mode

AUXILIARY = {"is_auxiliary": True}
_serial = count()


class Step(NamedTuple):
    """What one particle of one optimisation step is told.

    batches: the rows of each subsampled plate. particle: its number among the step's. age: steps taken so far.
    """

    batches: Mapping[str, Tensor]
    particle: Tensor
    age: Tensor


class Guide(nn.Module):
    """A distribution over a model's flat unconstrained latents. A new family writes `build` and `draw`.

    Discrete sites are summed out of the model. Parameters are registered under a name of the instance's own, so
    two guides never share any.
    """

    strata = 1  # the particles of a step must be a multiple of this
    particles = 8
    multimodal = False  # whether it is worth a thorough search for modes
    annealing = 0  # steps for which the rate is held, as while the objective is changing
    largest: ClassVar[float] = torch.inf  # the most latents that it serves
    is_point = False

    def __new__(cls, _model: Any = None, *args: Any, **kwargs: Any) -> Self:
        guide = super().__new__(cls)
        guide.__dict__["settings"] = (args, {name: value for name, value in kwargs.items() if name != "model"})
        return guide

    def untrained(self, model: Callable[..., Any]) -> Self:
        """A new guide for `model`, with the settings of this one."""
        args, kwargs = self.__dict__["settings"]
        return type(self)(model, *args, **kwargs)

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        self.models = (model,)  # in a tuple, or a model that is a Module would become part of the guide
        self.prefix = f"{type(self).__name__}{next(_serial)}"
        self.ready, self.age = False, 0

    def build(self, modes: Sequence[Mode]) -> None:
        """Create parameters, starting from a Gaussian fit to each mode found, the heaviest first."""
        raise NotImplementedError

    def draw(self) -> tuple[Tensor, Tensor]:
        """A reparameterised draw, and its log density."""
        raise NotImplementedError

    def require(self, space: Space) -> None:
        """Raise `Unsupported` if this guide cannot serve the model."""
        space.require_continuous()
        space.require_enumerable(instead="gumbel or gibbs")
        if space.size > self.largest:
            raise Unsupported(
                f"{type(self).__name__} serves at most {self.largest} latents, and this model has {space.size}. "
                "Use low_rank or normal."
            )

    def setup(self, space: Space, modes: Sequence[Mode] = ()) -> None:
        self.space, self.ready = space, True
        with torch.device(space.device):
            self.build(modes or self.blind_modes())

    def blind_modes(self) -> list[Mode]:
        """Where to start when nothing has been searched: near the priors' centres, and narrow."""
        spread = self.space.flat(lambda latent: latent.spread)
        centre = self.space.flat(lambda latent: latent.centre) + spread * (torch.rand_like(spread) - 0.5)
        return [Mode(centre, torch.ones_like(spread), shrink=0.1)]

    def propose(self, batches: Mapping[str, Tensor]) -> tuple[Substitute, Tensor]:
        """A draw, ready to be placed in the model, and its log density before the map to the sites."""
        flat, log_q = self.draw()
        return Substitute(self.space, flat), log_q

    def objective(self, step: Step) -> Tensor:
        """One particle's estimate of the ELBO, with the gradient to follow."""
        substitute, log_q = self.propose(step.batches)
        return self.space.log_density(substitute, step.batches) - log_q

    def weigh(self, batches: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """A draw of the sites, with its log joint density, log prior and log guide density."""
        substitute, log_q = self.propose(batches)
        with rows(batches):
            joint = Joint(self.space.trace(substitute))
        return substitute.values, torch.stack([joint.summed(), joint.prior, log_q - substitute.log_jacobian])

    def finish(self) -> Diagnostics:
        """Whatever follows the optimisation."""
        return Diagnostics()

    def _enter(self, /, *args: Any, **kwargs: Any) -> None:
        if not self.ready:
            space = Space(self.models[0], *args, **kwargs)
            with pyro.poutine.block():
                self.require(space)
                self.setup(space)
        self.space.args, self.space.kwargs = args, kwargs
        pyro.module(self.prefix, self)

    def loss(self, model: Any, guide: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        """The loss for `pyro.infer.SVI`. It honours the `subsample_size` of the model's plates."""
        self._enter(*args, **kwargs)
        batches = {name: torch.randperm(size)[:asked] for name, (size, asked) in self.space.plates.items() if asked}
        self.age += 1
        steps = [Step(batches, torch.tensor(particle), torch.tensor(self.age)) for particle in range(self.strata)]
        return -torch.stack([self.objective(step) for step in steps]).mean()

    def forward(self, /, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Sample the model's latent sites, as any Pyro guide does."""
        self._enter(*args, **kwargs)
        # An enclosing plate, as for vectorised particles, shows itself in this site's shape.
        batch = pyro.sample("_particles", dist.Normal(0.0, 1.0).mask(False), infer=AUXILIARY).shape
        draws = [self.sample_sites() for _ in range(batch.numel())]
        log_q = torch.stack([density for _, density in draws]).reshape(batch)
        pyro.sample("_density", dist.Delta(torch.zeros_like(log_q), log_q), infer=AUXILIARY)
        plates: dict[str, Any] = {}
        return {name: self._emit(name, [values[name] for values, _ in draws], batch, plates) for name in draws[0][0]}

    def sample_sites(self) -> tuple[dict[str, Tensor], Tensor]:
        """A draw of the sites in the model's own space, and its log density."""
        substitute, log_q = self.propose({})
        substitute = self.space.resolve(substitute)
        return substitute.values, log_q - substitute.log_jacobian

    def _emit(self, name: str, values: list[Tensor], batch: torch.Size, plates: dict[str, Any]) -> Tensor:
        event_dim, frames = self.space.structure(name)
        own = values[0].ndim - event_dim
        value = torch.stack(values).reshape((*batch[: max(len(batch) - own, 0)], *values[0].shape))
        with ExitStack() as stack:
            for frame in frames:
                if frame.name not in plates:
                    size, asked = self.space.plates.get(frame.name, (None, None))
                    plates[frame.name] = pyro.plate(frame.name, size, asked, dim=frame.dim)
                stack.enter_context(plates[frame.name])
            return pyro.sample(name, dist.Delta(pyro.subsample(value, event_dim), event_dim=event_dim))


def parameter(*shape: int, fill: float = 0.0) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, fill, dtype=torch.float64))


def standard_log_density(noise: Tensor) -> Tensor:
    return -(noise * noise).sum(-1) / 2 - noise.shape[-1] * log(2 * pi) / 2
