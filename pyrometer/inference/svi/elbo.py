"""The ELBO and its gradient as a function of one flat vector of parameters, on the engine."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import transform_to

from pyrometer.density.prototype import leaf_of
from pyrometer.density.space import Space
from pyrometer.errors import InputError, Unsupported, unknown
from pyrometer.guides.base import Guide, Step
from pyrometer.inference.engine import Batched, Layout, Packed
from pyrometer.inference.method import Context
from pyrometer.inference.target.density import backward

BatchSize = int | Mapping[str, int] | None
_HEAVY = 1_000_000  # operations a particle
_MOST_THREADS = 16  # beyond 64 particles, their noise no longer sets the number of steps


class MiniBatches:
    """Mini-batches of a model's plates: each pass goes through all the rows, in a new order.

    A bare number applies to the largest plate that holds observed sites. With None, plates keep the
    `subsample_size` that the model gives them.
    """

    def __init__(self, space: Space, batch_size: BatchSize) -> None:
        sizes = {name: asked for name, (_, asked) in space.plates.items() if asked}
        if isinstance(batch_size, Mapping):
            sizes |= batch_size
        elif batch_size is not None:
            observed = {frame.name for name in space.prototype.observed for frame in space.structure(name)[1]}
            if not observed & space.plates.keys():
                raise Unsupported("batch_size needs the observations in a plate with a size: pyro.plate(name, rows).")
            sizes[max(sorted(observed & space.plates.keys()), key=lambda name: space.plates[name][0])] = batch_size
        for name, size in sizes.items():
            if name not in space.plates:
                raise unknown("plate", name, space.plates)
            if size < 1:
                raise InputError(f"batch_size must be at least 1, not {size!r}.")
        self.space = space
        self.sizes = {name: size for name, size in sizes.items() if size < space.plates[name][0]}
        self.restart()
        space.require_subsampling(self.sizes)

    def restart(self) -> None:
        self.queues: dict[str, Iterator[Tensor]] = {name: iter(()) for name in self.sizes}

    @property
    def steps_a_pass(self) -> int:
        return max((self.space.plates[name][0] // size for name, size in self.sizes.items()), default=1)

    def next(self) -> dict[str, Tensor]:
        return {name: self._next(name, size) for name, size in self.sizes.items()}

    def _next(self, name: str, size: int) -> Tensor:
        batch = next(self.queues[name], None)
        if batch is None:
            rows = self.space.plates[name][0]
            self.queues[name] = iter(torch.randperm(rows, device=self.space.device)[: rows - rows % size].split(size))
            batch = next(self.queues[name])
        return batch


class _Params(Messenger):
    """Notes each `pyro.param`. Modules that keep their own may use one name twice, and the model's comes last."""

    def __init__(self) -> None:
        super().__init__()
        self.leaves: list[Tensor] = []
        self.named: dict[str, tuple[Tensor, Any]] = {}

    def _pyro_post_param(self, site: dict[str, Any]) -> None:
        name, leaf, state = site["name"], leaf_of(site["value"]), pyro.get_param_store()
        stored = name in state and leaf_of(state[name]) is leaf
        self.leaves.append(leaf)
        self.named[name] = leaf, state._constraints[name] if stored else site["kwargs"]["constraint"]


class Objective:
    """The guide's parameters, and the `pyro.param`s of the guide and the model, as one vector."""

    def __init__(self, guide: Guide, batches: MiniBatches, particles: int | None, context: Context) -> None:
        self.guide, self.batches, self.context = guide, batches, context
        with _Params() as params:
            guide.objective(Step(batches.next(), *torch.zeros(2, device=guide.space.device)))
        self.named, own = params.named, list(guide.parameters())
        leaves = dict.fromkeys([*own, *params.leaves])
        self.leaves = {str(n): leaf for n, leaf in enumerate(leaves) if leaf.requires_grad}
        if not self.leaves:
            raise InputError("The guide has no parameters to learn. Declare them with pyro.param.")
        self.layout, self.own = Layout.of(self.leaves), sum(leaf.numel() for leaf in own)
        self.initial = self.vector()
        self.estimate, self.shares = Batched(self._estimate, context.engine, few=True), 1
        self.numbers = self._numbered(particles or (1 if guide.is_point else guide.particles))
        self.each(self.initial, 0)
        if particles is None and self.estimate.tier == "plain":
            self.numbers = self._numbered(1 if guide.is_point or self.layout.size > 1000 else 2)
        elif particles is None and self.estimate.work > _HEAVY and self.estimate.lanes:
            self._spread()

    def _spread(self) -> None:
        """Share a batch's rows out among the particles, and give every thread some of those.

        Rows of one plate are independent, so the mean over particles is as before, and a step costs that much less.
        """
        count, sizes, whole = self.numbers.flat.numel(), list(self.batches.sizes.values()), self.estimate
        divisible = len(sizes) == 1 and count > 1 and sizes[0] >= 8 * count and not sizes[0] % count
        if divisible and whole.is_native and self.guide.strata == 1:
            wanted, same = self._on_first_batch(), False
            self.estimate, self.shares = Batched(self._estimate, self.context.engine, few=True), count
            with suppress(Exception):  # the model may have its batch's size written in, in a shape or a scale
                same = bool((self._on_first_batch().mean() - wanted.mean()).abs() <= 6 * wanted.std())
            if not same or not self.estimate.is_native or self.estimate.work > whole.work / 2:
                self.estimate, self.shares = whole, 1
        if self.shares == 1 and count > 1:
            self.numbers = self._numbered(max(count, whole.lanes * min(torch.get_num_threads(), _MOST_THREADS)))

    def _on_first_batch(self) -> Tensor:
        """Each particle's ELBO at the start, on the same rows at every call."""
        with torch.random.fork_rng([]):
            self.batches.restart()
            return self.each(self.initial, 0)[0]

    @property
    def work(self) -> int:
        """Of one particle on a whole batch."""
        return self.estimate.work * self.shares

    def params(self) -> dict[str, np.ndarray]:
        """The present value of each `pyro.param`."""
        values = {name: transform_to(constraint)(leaf) for name, (leaf, constraint) in self.named.items()}
        return {name: value.numpy(force=True).copy() for name, value in values.items()}

    def _numbered(self, particles: int) -> Packed:
        count = particles + -particles % self.guide.strata
        return Packed.of(torch.arange(count, device=self.guide.space.device))

    def vector(self) -> Tensor:
        return self.layout.pack(self.leaves).detach()

    @contextmanager
    def borrowed(self, vector: Tensor) -> Iterator[None]:
        """The parameters hold `vector` inside, and afterwards what they held before: they may be the user's."""
        before = [leaf.data for leaf in self.leaves.values()]
        for leaf, value in zip(self.leaves.values(), self.layout.unpack(vector.clone()).values(), strict=True):
            leaf.data = value.to(leaf.dtype)
        try:
            yield
        finally:
            for leaf, data in zip(self.leaves.values(), before, strict=True):
                leaf.data = data

    def _estimate(self, particle: Tensor, vector: Tensor, given: dict[str, Tensor]) -> dict[str, Tensor]:
        age = given.pop("age")
        try:
            with self.borrowed(vector), torch.enable_grad():
                elbo = self.guide.objective(Step({name[1:]: rows for name, rows in given.items()}, particle, age))
                with backward(self.guide.space):
                    gradients = torch.autograd.grad(elbo, list(self.leaves.values()), materialize_grads=True)
        except torch.linalg.LinAlgError:
            return {"elbo": vector.sum() * torch.nan} | self.layout.unpack(vector * torch.nan)
        return {"elbo": elbo} | dict(zip(self.leaves, gradients, strict=True))

    def each(self, vector: Tensor, age: int, numbers: Packed | None = None) -> Tensor:
        """Each particle's ELBO in the first row, and its gradient in the rest."""
        numbers = numbers or self.numbers
        given = {"age": vector.new_tensor(age)} | {f":{name}": rows for name, rows in self.batches.next().items()}
        if self.shares == 1:
            return self.estimate(numbers, Packed.shared(vector), Packed.shared(given)).flat
        share = numbers.value % self.shares
        given = {
            name: each.reshape(self.shares, -1)[share] if each.ndim else each.expand(len(share))
            for name, each in given.items()
        }
        return self.estimate(numbers, Packed.shared(vector), Packed.of(given)).flat

    def __call__(self, vector: Tensor, age: int) -> tuple[float, Tensor]:
        """The mean over particles. The ELBO is NaN unless it and the gradient are finite."""
        each = self.each(vector, age)
        mean = each @ each.new_full(each.shape[1:], 1 / each.shape[1])  # several times faster than mean(1)
        return (mean[0] + 0 * mean.sum()).item(), mean[1:]
