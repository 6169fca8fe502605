"""A problem's log density and gradient, for many chains at once."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrometer.density.joint import log_prob, sample_sites
from pyrometer.density.plates import rows
from pyrometer.density.space import Space, WideSpace, placing
from pyrometer.density.substitute import Substitute, comes_and_goes
from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.errors import InputError, Unsupported
from pyrometer.inference import budgets
from pyrometer.inference.engine import Batched, Layout, Packed, Reusable
from pyrometer.inference.engine.absorbing import Absorbing
from pyrometer.inference.method import Context
from pyrometer.inference.problem import Problem

_LARGEST_DETERMINISTIC = 50_000  # elements; 4,000 draws of that many take 1.6 GB
_FIXED_PARAMS = "The model's pyro.params were held at their initial values. Only a guide learns them."
_REACH = (1, 1, 4, 4, 1, 1, 12, 12)  # of each of eight starts, in mirrored pairs
_NOISY_LOGS = (17.0, 32.0, 35.0)  # at which lgamma of exp(2x), or of exp(x), rounds by nats; from 37 on, it absorbs 1
_LIGHT_WORK, _HEAVY_WORK = 5000, 250_000  # worth two threads: of whole transitions, and of single gradients
_MOST_THREADS = 16  # more chains make a fit no shorter, and the worst one's E-BFMI likelier to fail by chance
_MOST_POSITIONS = 64_000  # which leaves room to keep 4,000 draws a chain
_LARGEST_LOG = 750.0  # whose exp overflows


class RandomDensity(Unsupported):
    """The model gives another density each time that it runs, which only the ELBO can average over."""


class Point(NamedTuple):
    position: Tensor
    gradient: Tensor
    log_density: Tensor


class Evaluation(NamedTuple):
    """A `Point`, then the prior location and log scale of each hierarchical element."""

    position: Tensor
    gradient: Tensor
    log_density: Tensor
    loc: Tensor
    log_scale: Tensor


def space_of(problem: Problem, context: Context, wide: bool = True) -> Space:
    """`wide` must be False where Pyro's own code will hand values to the model. A scenario chooses its own dtype."""
    kind = WideSpace if wide and context.engine != "pyro" and not problem.scenario else Space
    moved = problem if context.device.type == "cpu" else problem.to(context.device)
    with placing(context.device):
        space = kind(moved.model, *moved.args, **moved.kwargs)
    space.absorbing = context.absorbing
    for name in context.rotations.keys() & space.latents.keys():
        space.rotate(name, context.rotations[name])
    return space


def backward(space: Space) -> AbstractContextManager[Any]:
    """Where the gradients of `space` are taken."""
    return Absorbing() if space.absorbing else nullcontext()


def one_batch(space: Space) -> str:
    return (
        f"Plate {min(space.short)!r} states more rows than the model is given, so one batch would stand for all of "
        "them. Pass all the rows, and index them by the plate (`with pyro.plate(...) as rows`) for mini-batches; or, "
        "if these rows are all there are, give the plate their number."
    )


def kept_sites(space: Space) -> tuple[list[str], Diagnostics]:
    """The deterministic sites to report, and a note on any that are too large."""
    sizes = {name: shape.numel() for name, shape in space.prototype.deterministic.items()}
    notes = [
        f"The deterministic site {name!r} is left out of the draws for its size. fit.predict gives it."
        for name, size in sizes.items()
        if size > _LARGEST_DETERMINISTIC
    ]
    return [name for name, size in sizes.items() if size <= _LARGEST_DETERMINISTIC], Diagnostics(notes=tuple(notes))


def in_blocks(fn: Callable[[Tensor], Packed], flat: Tensor, size: int = 0) -> dict[str, Tensor]:
    """`fn` on each row of `flat`, a few hundred at a time; fewer if rows, or results of this `size`, are long."""
    block = max(8, min(512, 4_000_000 // max(flat.shape[1], size, 1) // 8 * 8))
    results = [fn(part) for part in flat.split(block)]
    return {
        name: torch.cat([each.layout.field(each.flat.t(), name) for each in results])
        for name in results[0].layout.fields
    }


class Target:
    """The density over a `Space`'s flat vector, with discrete sites summed out.

    With `recentre`, hierarchical sites are held in partly centred coordinates, whose weights `centring` a
    sampler may change between calls.
    """

    def __init__(
        self, space: Space, context: Context, recentre: bool = False, batches: Mapping[str, Tensor] | None = None
    ) -> None:
        space.require_continuous()
        space.require_enumerable(instead="gibbs")
        self.space, self.size, self.context, self.batches = space, space.size, context, batches
        space.settle_hierarchy()
        hierarchical = space.where(lambda latent: latent.hierarchical).double()
        self.hierarchical = hierarchical.nonzero()[:, 0][: None if recentre else 0]
        self.centring = Packed.shared(torch.ones_like(hierarchical))
        self.evaluate: Batched = Reusable(self._evaluate, context.engine)
        self._sites = Reusable(self._sites_at, context.for_checks().engine, strict=True)
        self._wanted, self.notes = kept_sites(space)
        if space.prototype.params:
            self.notes += Diagnostics(notes=(_FIXED_PARAMS,))
        self.point = Layout.of(Point(hierarchical, hierarchical, hierarchical[0]))

    def __call__(self, position: Tensor | Packed) -> Packed:
        """An `Evaluation` for each chain."""
        return self.evaluate(position, *self.conditions)

    @property
    def conditions(self) -> tuple[Packed, ...]:
        """What `evaluate` takes after the position."""
        return (self.centring,)

    @property
    def work(self) -> int:
        """Roughly what one chain's gradient costs."""
        return self.evaluate.work // self.speed + (0 if self.is_fast else budgets.PLAIN_RUN)

    @property
    def calls(self) -> int:
        """How many calls to torch one run in plain Pyro makes; or 0, if they were not counted."""
        return self.evaluate.calls if isinstance(self.evaluate, Reusable) else 0

    @property
    def speed(self) -> int:
        return budgets.GPU_SPEED if self.space.device.type == "cuda" else 1

    @property
    def is_fast(self) -> bool:
        """Whether a gradient costs no Python for each operation: it is compiled, or replayed on a GPU."""
        return self.evaluate.tier == ("traced" if self.space.device.type == "cuda" else "compiled")

    def weights(self, centring: Tensor) -> Tensor | None:
        return centring if len(self.hierarchical) else None

    def _evaluate(self, position: Tensor, centring: Tensor) -> Evaluation:
        flat = position.detach().requires_grad_()
        substitute = Substitute(self.space, flat, self.weights(centring))
        try:
            with torch.enable_grad():
                log_density = self.space.log_density(substitute, self.batches)
            if not self.batches and (absent := self.space.latents.keys() - substitute.values.keys()):
                raise comes_and_goes(min(absent))
            if not log_density.requires_grad:
                raise InputError(
                    f"The log density does not vary with {', '.join(list(self.space.latents)[:5])}, so the posterior "
                    "is improper. Give a proper prior, and look for a latent that is detached or never used."
                )
            with backward(self.space):
                [gradient] = torch.autograd.grad(log_density, flat, materialize_grads=True)
        except torch.linalg.LinAlgError:
            nothing = torch.full_like(position, torch.nan)
            return Evaluation(position, nothing, nothing[0], *[nothing[self.hierarchical]] * 2)
        frames = (torch.cat([flat[:0], *parts]) for parts in (substitute.locs, substitute.log_scales))
        return Evaluation(position, gradient, log_density, *frames)

    def probed(self, positions: Tensor) -> Packed:
        """Evaluations at any number of points, which belong to no chain."""
        return self(positions)

    def jittered(self, positions: Tensor) -> Tensor:
        """Copies that differ by next to nothing. Rounding takes few values, so it takes many to be sure of two."""
        count, unbounded = 16 if self.size <= 100 else 4, self.space.where(lambda latent: latent.unbounded)
        waves = torch.arange(count * self.size, dtype=positions.dtype, device=positions.device).square().sin()
        return positions + waves.reshape(count, 1, -1) * torch.where(unbounded, 1e-13 * positions, 1e-6)

    def rounding(self, positions: Tensor) -> Tensor:
        """How much the log density varies there beyond what its gradient says, as where huge terms cancel."""
        copies = self.jittered(positions)
        found = self.probed(copies.flatten(0, 1))
        grad = found.gradient[: len(positions)].nan_to_num(0, 0, 0)
        levels = found.log_density.reshape(len(copies), -1) - ((copies - positions) * grad).sum(2)
        return (levels.amax(0) - levels.amin(0) + 1e-15 * levels[0].abs()).nan_to_num(torch.inf)

    def past_rounding(self, positions: Tensor) -> Tensor:
        """Which lie beyond a stretch where the density is noise. Huge terms there cancel exactly, and look smooth."""
        logarithmic = positions.abs() < _LARGEST_LOG
        nearer = torch.stack([torch.where(logarithmic, positions.clamp(-cap, cap), positions) for cap in _NOISY_LOGS])
        moved = (nearer != positions).any(2)
        found = torch.zeros_like(moved)
        if moved.any():
            level = self.probed(nearer[moved]).log_density
            found[moved] = self.rounding(nearer[moved]) > 1 + 1e-6 * level.abs()
        return found.any(0)

    def traced(self, position: Tensor, space: Space | None = None) -> tuple[Any, Substitute]:
        """One run of the model in plain Pyro, and what placed its latents."""
        space = space or self.space
        substitute = Substitute(space, position, self.weights(self.centring.flat))
        with rows(self.batches):
            return space.trace(substitute), substitute

    def on_trace(self, position: Tensor) -> float:
        """The log density on the traced tier, by a trace that is taken elsewhere."""
        traced = Batched(self._evaluate, "traced")
        traced(self.space.anywhere()[None], self.centring)
        return traced(position[None], self.centring).log_density.item() if traced.tier == "traced" else torch.nan

    def starts(self, chains: int, from_priors: bool = False) -> Packed:
        """Evaluations at spread-out points where the density and its gradient are finite.

        They come in mirrored pairs, within 2 of the priors' centres. In a small model some go much further along
        unbounded sites, so that a distant mode has a chance to show itself. With `from_priors`, a quarter are
        drawn from the priors instead, which know the latents' units.
        """
        unbounded = self.space.where(lambda latent: latent.unbounded).double()
        far = unbounded.new_tensor(_REACH if self.size <= 50 else [1]).repeat(chains)[:chains, None]
        width = 2 * far**unbounded
        centre = self.space.flat(lambda latent: latent.centre)
        spread = self.space.flat(lambda latent: latent.spread)

        def scattered(reach: Tensor | float) -> Tensor:
            half = 2 * torch.rand((chains + 1) // 2, self.size, dtype=torch.float64, device=centre.device) - 1
            return centre + reach * spread * torch.stack([half, -half], 1).flatten(0, 1)[:chains]

        position = scattered(width)
        if from_priors:
            drawn = torch.arange(chains, device=centre.device) % 8 // 2 == 2
            position[drawn] = self.space.from_priors(position[drawn])
        for attempt in range(60):
            found = self(position)
            good = found.log_density.isfinite() & found.gradient.isfinite().all(1)
            if good.all():
                self._require_repeatable(position, found)
                return found
            if not good.any() and not (found.log_density == -torch.inf).all():
                self.context.absorb()
            # Alternately nearer the centre, where nothing overflows, and further out, past any hard bound.
            again = scattered(width * 1.1 ** (attempt * (-1) ** attempt))
            position = torch.where(
                good[:, None], position, self.space.from_priors(again) if attempt % 5 == 4 else again
            )
        if not good.any():
            raise InputError(self._why_not_finite(scattered(width / 4)[0]))
        return self(position[good][torch.arange(chains) % int(good.sum())])

    def _require_repeatable(self, position: Tensor, found: Packed) -> None:
        if self.evaluate.is_pure:
            return
        if not torch.allclose(self(position).log_density, found.log_density, rtol=1e-5, atol=1e-3):
            raise RandomDensity(
                "The model's density changes from run to run, as it draws random numbers outside pyro.sample, so a "
                "sampler cannot serve it. Give a plate subsample_size in place of rows that you choose, and turn "
                "dropout off; or use a guide, such as normal."
            )

    def spread_chains(self, chains: int | None, threaded: bool = True) -> Packed:
        """Starts for this many chains; or, given None, for as many as suit the device and the tier."""
        found = self.starts(chains or (256 if self.space.device.type == "cuda" else 8))
        if self.space.short:
            raise Unsupported(one_batch(self.space))
        if chains is None and self.evaluate.tier == "plain":
            return self(found.position[:4])
        return self.starts(self.abreast) if threaded and not chains and self.abreast > len(found.log_density) else found

    @property
    def abreast(self) -> int:
        """How many chains it takes to give each thread a group, as far as the work is worth it and memory allows."""
        lanes = max(self.evaluate.lanes, 1)
        worth = min(_MOST_THREADS, _MOST_POSITIONS // (lanes * self.size)) if self.work >= _LIGHT_WORK else 0
        groups = max(worth, 2) if self.evaluate.is_native else 1 + (self.work >= _HEAVY_WORK)
        return max(8, lanes * min(torch.get_num_threads(), groups))

    def _why_not_finite(self, position: Tensor) -> str:
        with rows():
            trace = self.space.trace(Substitute(self.space, position))
        for site in sample_sites(trace):
            total = log_prob(site).sum().item()
            if not np.isfinite(total):
                return (
                    f"The log density is not finite at any starting point: site {site['name']!r} gives {total}. "
                    "Look for empty or infinite values in its inputs, and for parameters out of range."
                )
        return (
            "The gradient of the log density is not finite at any starting point. Look for a square root or "
            "logarithm at 0, and for NaN in the unused branch of a torch.where."
        )

    def _sites_at(self, position: Tensor, centring: Tensor, *uniforms: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            values = self.space.constrain(position, self.weights(centring)).values
            return self.space.complete(values, self._wanted, *uniforms)

    def sites(self, positions: Tensor) -> dict[str, np.ndarray]:
        """Every site in the model's own space, from positions shaped (chain, draw, size)."""
        flat = positions.reshape(-1, self.size)
        if not (self._wanted or self.space.discrete or len(self.hierarchical)) and self.space.is_fixed:
            return {name: each.numpy(force=True) for name, each in self.space.mapped(positions.double()).items()}
        size = self.space.noise_size

        def at(part: Tensor) -> Packed:
            """The noise is an argument, so that the trace can be kept."""
            uniforms = [torch.rand(len(part), size, dtype=torch.float64, device=part.device)] if size else []
            return self._sites(part, self.centring, *uniforms)

        return {
            name: values.reshape(*positions.shape[:2], *values.shape[1:]).numpy(force=True)
            for name, values in in_blocks(at, flat, size).items()
        }

    def recentred(self, at: Packed, weights: Tensor) -> Packed:
        """The same states as `at`, after giving the hierarchical elements new weights."""
        old, position = self.centring.flat[self.hierarchical], at.position.clone()
        standard = (position[:, self.hierarchical] - old * at.loc) / (old * at.log_scale).exp()
        position[:, self.hierarchical] = weights * at.loc + (weights * at.log_scale).exp() * standard
        self.centre(weights)
        return self(position)

    def centre(self, weights: Tensor) -> None:
        self.centring = Packed.shared(self.centring.flat.index_put([self.hierarchical], weights))
