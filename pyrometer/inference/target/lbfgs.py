"""L-BFGS from many starts at once, one evaluation an iteration.

It uses the compact form of Byrd, Nocedal and Schnabel (1994) and the diagonal update of Gilbert and
Lemaréchal (1989), which copes with latents whose scales differ by many orders.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyrometer.inference.engine import CachedKernel, Layout, Packed
from pyrometer.inference.target.density import Point

_MOST_PAIRS, _FEWEST_PAIRS = 16, 4  # Nocedal and Wright (2006) advise 3 to 20
_ROOM = 1_000_000  # numbers in one start's remembered moves, beyond which it remembers fewer
_STALLED = 3  # iterations in a row that promise nothing, after which a start has converged


class Climb(NamedTuple):
    """One start's state: the position to try next, the best `Point` so far, and the curvature that it has seen."""

    trial: Tensor
    position: Tensor
    gradient: Tensor
    log_density: Tensor
    derivative: Tensor  # directional, along a whole step
    length: Tensor  # the share of a whole step that `trial` takes
    stalled: Tensor
    scaling: Tensor
    steps: Tensor
    gradient_changes: Tensor


class Climbed(NamedTuple):
    position: Tensor
    value: Tensor
    scale: Tensor
    converged: Tensor


def maximise(density: Callable[[Packed], Packed], position: Tensor, iterations: int, tolerance: float) -> Climbed:
    """Climb from each row of `position`. `density` takes positions to a `Packed` that begins with a `Point`."""
    count, size = position.shape
    first = density(Packed.of(position))
    gradient, value = first.gradient, first.log_density
    scaling = (1 / gradient.abs().clamp(min=1)).nan_to_num(1)
    pairs = position.new_zeros(count, min(_MOST_PAIRS, size + 2, max(_ROOM // size, _FEWEST_PAIRS)), size)
    progress = ((scaling * gradient**2).sum(1), torch.ones_like(value), torch.zeros_like(value))
    climb = Packed.of(Climb(position + scaling * gradient, position, gradient, value, *progress, scaling, pairs, pairs))
    trial, point = Layout.of(position[0]), Layout.of(Point(position[0], gradient[0], value[0]))
    advance, enough = CachedKernel(_advance), Packed.shared(position.new_tensor(tolerance))
    for _ in range(iterations):
        climb = advance(climb, density(climb.head(trial)).head(point), enough)
        climbing = sum(stalled < _STALLED for stalled in climb.listed("stalled"))
        if climbing <= count // 16:  # among many starts, a few always crawl
            break
    return Climbed(climb.position.clone(), climb.log_density.clone(), climb.scaling.sqrt(), climb.stalled >= _STALLED)


def _advance(old: Climb, tried: Point, tolerance: Tensor) -> Climb:
    """Take the trial if it gained enough, learn from it if it curved the right way, and choose the next."""
    finite = (tried.log_density.abs() + tried.gradient.abs().sum()) < torch.inf
    better = finite & (tried.log_density >= old.log_density + 1e-4 * old.length * old.derivative)
    step, gradient_change = old.trial - old.position, old.gradient - tried.gradient
    overlap = (step * gradient_change).sum()
    curved = better & (overlap > 1e-10 * old.length * old.derivative)
    steps, gradient_changes = (
        torch.where(curved, torch.cat([earlier[1:], new[None]]), earlier)
        for earlier, new in ((old.steps, step), (old.gradient_changes, gradient_change))
    )
    a, c = (old.scaling * gradient_change * gradient_change).sum(), (step * step / old.scaling).sum()
    updated = overlap / (a / old.scaling + gradient_change * gradient_change - a * (step / old.scaling) ** 2 / c)
    scaling = torch.where(curved & (updated > 0) & (updated < torch.inf), updated, old.scaling)
    stalled = torch.where(~(old.derivative > tolerance) | (old.length < 1e-12), old.stalled + 1, 0)
    length = torch.where(curved, (4 * old.length).clamp(max=1), torch.where(better, 3 * old.length, old.length / 5))
    best = Point._make(torch.where(better, new, kept) for new, kept in zip(tried, old[1:4], strict=True))
    direction = _newton_direction(steps, gradient_changes, scaling, best.gradient)
    derivative = (direction * best.gradient).sum()
    return Climb(
        best.position + length * direction, *best, derivative, length, stalled, scaling, steps, gradient_changes
    )


def _newton_direction(steps: Tensor, gradient_changes: Tensor, scaling: Tensor, gradient: Tensor) -> Tensor:
    overlaps = steps @ gradient_changes.T
    own = overlaps.diagonal()
    upper = overlaps + torch.eye(len(own), dtype=own.dtype, device=own.device) * (own == 0)  # pairs not yet filled
    first = torch.linalg.solve_triangular(upper, steps @ gradient[:, None], upper=True)[:, 0]
    rest = scaling * (gradient - first @ gradient_changes)
    second = torch.linalg.solve_triangular(upper.T, (own * first - gradient_changes @ rest)[:, None], upper=False)[:, 0]
    return rest + second @ steps
