"""One NUTS transition for many chains in lock step.

The multinomial No-U-Turn sampler (Hoffman and Gelman 2014; Betancourt 2017), with Stan's extra U-turn checks
across subtrees. Momentum and force are in whitened coordinates, where the mass matrix is the identity. A
trajectory always grows from its `last` end, and is reversed first to grow backwards. Chains that have stopped
idle until the others of their group have too.

Where steps are short, the tree holds only every so many of them, and bare leapfrog steps lie between. A run of
such steps is reversible and keeps volume, as one step does, and it spares the tree's copies and U-turn checks.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pyrometer.guides.whitening import Whitening
from pyrometer.inference.engine import CachedKernel, Layout, Packed
from pyrometer.inference.engine.control import repeated, subroutine, unless
from pyrometer.inference.mcmc.kernel import blank_move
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


class Motion(NamedTuple):
    """Part way through a leapfrog step: the momentum is half a step behind the position."""

    position: Tensor
    momentum: Tensor
    step_size: Tensor


class Draw(NamedTuple):
    """A `Move`, and what its trajectory was like."""

    position: Tensor
    gradient: Tensor
    log_density: Tensor
    acceptance: Tensor  # NaN if the first step met a hard bound
    energy: Tensor
    steps: Tensor
    diverged: Tensor


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum()


def begin(point: Point, step_size: Tensor, metric: Whitening) -> Tree:
    momentum, zero = torch.randn_like(point.position), torch.zeros_like(step_size)
    energy, end = (
        _dot(momentum, momentum) / 2 - point.log_density,
        (point.position, momentum, metric.transposed(point.gradient)),
    )
    return Tree(*point, energy, zero, zero, zero, zero > 0, zero > 0, step_size, energy, momentum, *end, *end)


def drift(tree: Tree, metric: Whitening) -> Motion:
    """To the next position. That is NaN for a stopped chain, which spares it the work on the plain tier."""
    momentum = tree.last_momentum + tree.step_size / 2 * tree.last_force
    position = torch.where(tree.stopped, torch.nan, tree.last_position + tree.step_size * metric.forward(momentum))
    return Motion(position, momentum, tree.step_size)


def glide(motion: Motion, point: Point, metric: Whitening) -> Motion:
    momentum = motion.momentum + motion.step_size * metric.transposed(point.gradient)
    return Motion(motion.position + motion.step_size * metric.forward(momentum), momentum, motion.step_size)


def kick(tree: Tree, motion: Motion, point: Point, metric: Whitening) -> Tree:
    """The one-point tree that follows `tree`."""
    force = metric.transposed(point.gradient)
    momentum = motion.momentum + tree.step_size / 2 * force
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


def merge(left: Tree, right: Tree, most: Tensor | None) -> Tree:
    """`left` then `right`.

    The outermost merge is given the `most` points that a tree may have. It favours the new half, and reverses the
    result half the time.
    """
    log_weight = torch.logaddexp(left.log_weight, right.log_weight)
    odds = right.log_weight - (log_weight if most is None else left.log_weight)
    moves = ~right.stopped & (torch.rand_like(odds).log() < odds)
    chosen = [torch.where(moves, new, old) for new, old in zip(right[:4], left[:4], strict=True)]
    momentum_sum = left.momentum_sum + right.momentum_sum
    turned = (
        _turned(momentum_sum, left.first_momentum, right.last_momentum)
        | _turned(left.momentum_sum + right.first_momentum, left.first_momentum, right.first_momentum)
        | _turned(right.momentum_sum + left.last_momentum, left.last_momentum, right.last_momentum)
    )
    first, last, steps, stopped = left[-6:-3], right[-3:], left.steps + right.steps, right.stopped | turned
    totals = (log_weight, left.acceptance + right.acceptance, steps, left.diverged | right.diverged)
    fixed = (left.step_size, left.initial_energy)
    if most is None:
        return Tree._make([*chosen, *totals, stopped, *fixed, momentum_sum, *first, *last])
    reverse = torch.rand_like(odds) < 0.5
    sign = 1 - 2 * reverse.double()

    def end(own: tuple[Tensor, ...], other: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        position, momentum, force = (torch.where(reverse, b, a) for a, b in zip(own, other, strict=True))
        return position, sign * momentum, force

    ends = (*end(first, last), *end(last, first))
    return Tree._make([*chosen, *totals, stopped | (steps >= most), *fixed, sign * momentum_sum, *ends])


def finish(tree: Tree, glides: Tensor) -> Draw:
    return Draw(*tree[:3], tree.acceptance / tree.steps, tree.energy, tree.steps * (glides + 1), tree.diverged)


def _inner(left: Tree, right: Tree) -> Tree:
    return merge(left, right, None)


class Transition:
    """Gives each chain's `Draw`, from a tree of at `most` so many points, with `glides` bare steps before each."""

    def __init__(self, target: Target, max_depth: int) -> None:
        self.target, self.max_depth = target, max_depth
        self.begin, self.finish, self.inner, self.outermost = map(CachedKernel, (begin, finish, _inner, merge))
        self.drift, self.glide, self.kick = map(CachedKernel, (drift, glide, kick))
        move = blank_move(target)
        self.position = Layout.of(move.position)
        self.gives = Layout.of(Draw(*move, move.acceptance, move.acceptance, move.acceptance > 0))

    def __call__(self, start: Packed, step_size: Packed, most: Packed, glides: Packed, *given: Packed) -> Packed:
        def doubled(tree: Packed, depth: int) -> Packed:
            tree = self.outermost(tree, self._subtree(depth, tree, glides, *given), most)
            return unless("stopped", tree, lambda: doubled(tree, depth + 1)) if depth + 1 < self.max_depth else tree

        return self.finish(doubled(self.begin(start, step_size, given[0]), 0), glides)

    def _subtree(self, depth: int, tree: Packed, *given: Packed) -> Packed:
        """The 2^depth points that follow `tree`, cut short once every chain has stopped."""
        return subroutine(depth, partial(self._halves, depth) if depth else self._leaf, tree, *given)

    def _halves(self, depth: int, tree: Packed, *given: Packed) -> Packed:
        left = self._subtree(depth - 1, tree, *given)

        def both() -> Packed:
            return self.inner(left, self._subtree(depth - 1, left, *given))

        return unless("stopped", left, both) if depth > _UNWATCHED else both()

    def _leaf(self, tree: Packed, glides: Packed, metric: Packed, *conditions: Packed) -> Packed:
        def reached(motion: Packed) -> Packed:
            return self.target.evaluate(motion.head(self.position), *conditions).head(self.target.point)

        [motion] = repeated(glides, lambda now: (self.glide(now, reached(now), metric),), self.drift(tree, metric))
        return self.kick(tree, motion, reached(motion), metric)
