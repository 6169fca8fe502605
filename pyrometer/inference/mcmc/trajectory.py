"""One NUTS transition for many chains in lock step.

The multinomial No-U-Turn sampler (Hoffman and Gelman 2014; Betancourt 2017), with Stan's extra U-turn checks
across subtrees. Momentum and force are in whitened coordinates, where the mass matrix is the identity. A
trajectory always grows from its `last` end, and is reversed first to grow backwards. Chains that have stopped
idle until the others have too.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pyrometer.guides.whitening import Whitening
from pyrometer.inference.engine import CachedKernel, CallTape, Packed
from pyrometer.inference.target.density import Point, Target

_DIVERGENCE = 1000.0  # an energy error beyond this means that the integrator has failed
_UNWATCHED = 2  # up to this depth, a look at whether every chain has stopped costs more than it saves


class Tree(NamedTuple):
    """A stretch of trajectory. It begins with the fields of its chosen `Point`."""

    position: Tensor
    gradient: Tensor
    log_density: Tensor
    energy: Tensor
    log_weight: Tensor
    acceptance: Tensor  # summed over its steps
    steps: Tensor
    diverged: Tensor
    stopped: Tensor
    step_size: Tensor
    initial_energy: Tensor
    momentum_sum: Tensor
    first_position: Tensor
    first_momentum: Tensor
    first_force: Tensor
    last_position: Tensor
    last_momentum: Tensor
    last_force: Tensor


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum()


def begin(point: Point, step_size: Tensor, metric: Whitening) -> Tree:
    momentum, zero = torch.randn_like(point.position), torch.zeros_like(step_size)
    energy, end = (
        _dot(momentum, momentum) / 2 - point.log_density,
        (point.position, momentum, metric.transposed(point.gradient)),
    )
    return Tree(*point, energy, zero, zero, zero, zero > 0, zero > 0, step_size, energy, momentum, *end, *end)


def drift(tree: Tree, metric: Whitening) -> Tensor:
    """The next position. NaN for a stopped chain, which spares it the work on the plain tier."""
    momentum = tree.last_momentum + tree.step_size / 2 * tree.last_force
    return torch.where(tree.stopped, torch.nan, tree.last_position + tree.step_size * metric.forward(momentum))


def kick(tree: Tree, point: Point, metric: Whitening) -> Tree:
    """The one-point tree that follows `tree`."""
    force = metric.transposed(point.gradient)
    momentum = tree.last_momentum + tree.step_size / 2 * (tree.last_force + force)
    energy = _dot(momentum, momentum) / 2 - point.log_density
    log_weight = tree.initial_energy - energy
    failed = ~(log_weight.abs() < torch.inf) | (log_weight < -_DIVERGENCE)
    # A hard bound in the model ends a trajectory too, but says nothing of the step size.
    wall = (point.log_density == -torch.inf) & (_dot(force, force) < torch.inf)
    counted = ~(tree.stopped | (wall & ((tree.initial_energy - tree.energy).abs() < 1)))
    acceptance = torch.where(failed, 0, log_weight.clamp(max=0).exp())
    end = (point.position, momentum, force)
    status = (counted.double(), failed & counted & ~wall, failed | tree.stopped, tree.step_size, tree.initial_energy)
    return Tree(*point, energy, log_weight, acceptance, *status, momentum, *end, *end)


def _turned(momentum_sum: Tensor, first: Tensor, last: Tensor) -> Tensor:
    return (_dot(momentum_sum, first) <= 0) | (_dot(momentum_sum, last) <= 0)


def merge(left: Tree, right: Tree, outermost: Tensor) -> Tree:
    """`left` then `right`. The outermost merge favours the new half, and reverses the result half the time."""
    log_weight = torch.logaddexp(left.log_weight, right.log_weight)
    odds = right.log_weight - torch.where(outermost, left.log_weight, log_weight)
    moves = ~right.stopped & (torch.rand_like(odds).log() < odds)
    chosen = [torch.where(moves, new, old) for new, old in zip(right[:4], left[:4], strict=True)]
    momentum_sum = left.momentum_sum + right.momentum_sum
    turned = (
        _turned(momentum_sum, left.first_momentum, right.last_momentum)
        | _turned(left.momentum_sum + right.first_momentum, left.first_momentum, right.first_momentum)
        | _turned(right.momentum_sum + left.last_momentum, left.last_momentum, right.last_momentum)
    )
    reverse = outermost & (torch.rand_like(odds) < 0.5)
    sign = 1 - 2 * reverse.double()

    def end(own: tuple[Tensor, ...], other: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        position, momentum, force = (torch.where(reverse, b, a) for a, b in zip(own, other, strict=True))
        return position, sign * momentum, force

    first, last = left[-6:-3], right[-3:]
    totals = (left.acceptance + right.acceptance, left.steps + right.steps, left.diverged | right.diverged)
    status = (right.stopped | turned, left.step_size, left.initial_energy)
    return Tree._make(
        [*chosen, log_weight, *totals, *status, sign * momentum_sum, *end(first, last), *end(last, first)]
    )


class Transition:
    """`Transition(target)(start, step_size, metric, max_depth)` is the finished `Tree` of each chain.

    `start` must begin with a `Point`, as a `Tree` does.
    """

    def __init__(self, target: Target) -> None:
        self.target, self.gradients = target, 0
        self.begin, self.drift, self.kick, self.merge = (
            CachedKernel(begin),
            CachedKernel(drift),
            CachedKernel(kick),
            CachedKernel(merge),
        )
        flags = (torch.tensor(flag, device=target.space.device) for flag in (False, True))
        self.inner, self.outermost = map(Packed.shared, flags)
        self.openings = [CallTape(partial(self._opening, depth)) for depth in range(_UNWATCHED + 1)]
        self.twig = CallTape(partial(self._steps, _UNWATCHED))

    def __call__(self, start: Packed, step_size: Packed, metric: Packed, max_depth: int) -> Packed:
        given, opened = (metric, *self.target.conditions), min(max_depth, _UNWATCHED)
        tree = self.openings[opened](start.head(self.target.point), step_size, *given)
        self.gradients += 2**opened - 1
        for depth in range(opened, max_depth):
            if all(tree.listed("stopped")):
                break
            tree = self.merge(tree, self._grow(depth, tree, *given), self.outermost)
        return tree

    def _opening(self, doublings: int, start: Packed, step_size: Packed, metric: Packed, *conditions: Packed) -> Packed:
        tree = self.begin(start, step_size, metric)
        for depth in range(doublings):
            tree = self.merge(tree, self._steps(depth, tree, metric, *conditions), self.outermost)
        return tree

    def _grow(self, depth: int, tree: Packed, *given: Packed) -> Packed:
        """`_steps`, cut short once every chain has stopped."""
        if depth == _UNWATCHED:
            self.gradients += 2**depth
            return self.twig(tree, *given)
        left = self._grow(depth - 1, tree, *given)
        if all(left.listed("stopped")):
            return left
        return self.merge(left, self._grow(depth - 1, left, *given), self.inner)

    def _steps(self, depth: int, tree: Packed, metric: Packed, *conditions: Packed) -> Packed:
        """The 2^depth steps that follow `tree`."""
        if not depth:
            reached = self.target.evaluate(self.drift(tree, metric), *conditions)
            return self.kick(tree, reached.head(self.target.point), metric)
        left = self._steps(depth - 1, tree, metric, *conditions)
        return self.merge(left, self._steps(depth - 1, left, metric, *conditions), self.inner)
