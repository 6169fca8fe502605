"""The arithmetic of a NUTS trajectory, for one chain. `transition` puts its pieces together.

The multinomial No-U-Turn sampler (Hoffman and Gelman 2014; Betancourt 2017), with Stan's extra U-turn checks
across subtrees. Momentum and force are in whitened coordinates, where the mass matrix is the identity. A
trajectory always grows from its `last` end, and is reversed first to grow backwards. Chains that have stopped
idle until the others of their group have too.

Where steps are short, the tree holds only every so many of them, and bare leapfrog steps lie between. A run of
such steps is reversible and keeps volume, as one step does, and it spares the tree's copies and U-turn checks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrometer.guides.whitening import Whitening
from pyrometer.inference.target.density import Point

_DIVERGENCE = 1000.0  # an energy error beyond this means that the integrator has failed


class Tree(NamedTuple):
    """A stretch of trajectory. It begins with the fields of its chosen `Point`."""

    position: Tensor
    gradient: Tensor
    log_density: Tensor
    energy: Tensor
    log_weight: Tensor
    acceptance: Tensor  # summed over its steps
    steps: Tensor
    refinements: Tensor  # the further steps that it took to halve some of those
    diverged: Tensor
    stopped: Tensor
    step_size: Tensor
    initial_energy: Tensor
    momentum_sum: Tensor
    first_position: Tensor
    first_momentum: Tensor
    first_force: Tensor
    first_energy: Tensor
    last_position: Tensor
    last_momentum: Tensor
    last_force: Tensor
    last_energy: Tensor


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
    refinements: Tensor
    diverged: Tensor


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum()


def begin(point: Point, step_size: Tensor, metric: Whitening) -> Tree:
    momentum, zero = torch.randn_like(point.position), torch.zeros_like(step_size)
    energy = _dot(momentum, momentum) / 2 - point.log_density
    end = (point.position, momentum, metric.transposed(point.gradient), energy)
    return Tree(*point, energy, zero, zero, zero, zero, zero > 0, zero > 0, step_size, energy, momentum, *end, *end)


def drift(tree: Tree, metric: Whitening) -> Motion:
    """To the next position. That is NaN for a stopped chain, which spares it the work on the plain tier."""
    momentum = tree.last_momentum + tree.step_size / 2 * tree.last_force
    position = torch.where(tree.stopped, torch.nan, tree.last_position + tree.step_size * metric.forward(momentum))
    return Motion(position, momentum, tree.step_size)


def glide(motion: Motion, point: Point, metric: Whitening) -> Motion:
    momentum = motion.momentum + motion.step_size * metric.transposed(point.gradient)
    return Motion(motion.position + motion.step_size * metric.forward(momentum), momentum, motion.step_size)


def is_wall(log_density: Tensor, force: Tensor) -> Tensor:
    return (log_density == -torch.inf) & (_dot(force, force) < torch.inf)


def kick(tree: Tree, motion: Motion, point: Point, metric: Whitening) -> Tree:
    """The one-point tree that follows `tree`."""
    force = metric.transposed(point.gradient)
    momentum = motion.momentum + tree.step_size / 2 * force
    energy = _dot(momentum, momentum) / 2 - point.log_density
    log_weight = tree.initial_energy - energy
    failed = ~(log_weight.abs() < torch.inf) | (log_weight < -_DIVERGENCE)
    # A hard bound in the model ends a trajectory too, but says nothing of the step size.
    wall = is_wall(point.log_density, force)
    counted = ~(tree.stopped | (wall & ((tree.initial_energy - tree.energy).abs() < 1)))
    acceptance = torch.where(failed, 0, log_weight.clamp(max=0).exp())
    end = (point.position, momentum, force, energy)
    totals = (log_weight, acceptance, counted.double(), torch.zeros_like(energy), failed & counted & ~wall)
    return Tree(
        *point, energy, *totals, failed | tree.stopped, tree.step_size, tree.initial_energy, momentum, *end, *end
    )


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
    first, last, steps, stopped = left[-8:-4], right[-4:], left.steps + right.steps, right.stopped | turned
    refinements = left.refinements + right.refinements
    totals = (log_weight, left.acceptance + right.acceptance, steps, refinements, left.diverged | right.diverged)
    fixed = (left.step_size, left.initial_energy)
    if most is None:
        return Tree._make([*chosen, *totals, stopped, *fixed, momentum_sum, *first, *last])
    reverse = torch.rand_like(odds) < 0.5
    sign = 1 - 2 * reverse.double()

    def end(own: tuple[Tensor, ...], other: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        position, momentum, force, energy = (torch.where(reverse, b, a) for a, b in zip(own, other, strict=True))
        return position, sign * momentum, force, energy

    ends = (*end(first, last), *end(last, first))
    return Tree._make([*chosen, *totals, stopped | (steps >= most), *fixed, sign * momentum_sum, *ends])


def finish(tree: Tree, glides: Tensor) -> Draw:
    steps = (tree.steps * (glides + 1), tree.refinements * (glides + 1))
    return Draw(*tree[:3], tree.acceptance / tree.steps, tree.energy, *steps, tree.diverged)


def merge_within(left: Tree, right: Tree) -> Tree:
    return merge(left, right, None)
