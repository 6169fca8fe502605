"""L-BFGS from many starts at once, one evaluation an iteration.

It uses the compact form of Byrd, Nocedal and Schnabel (1994) and the diagonal update of Gilbert and
Lemaréchal (1989), which copes with latents whose scales differ by many orders.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyrometer.inference.engine import Bundle, Fixed, Layout
from pyrometer.inference.target import Point

_MOST_PAIRS, _FEWEST_PAIRS = 16, 4
_ROOM = 1_000_000  # numbers in one start's remembered moves, beyond which it remembers fewer
_CALM = 3  # iterations in a row that promise nothing, after which a start has converged


class Climb(NamedTuple):
    """One start's state: the position to try next, the best `Point` so far, and the curvature that it has seen."""

    trial: Tensor
    position: Tensor
    gradient: Tensor
    log_density: Tensor
    promise: Tensor  # the gain of a whole step, were the slope to hold
    length: Tensor  # the share of a whole step that `trial` takes
    calm: Tensor
    scaling: Tensor
    moves: Tensor
    bends: Tensor


class Climbed(NamedTuple):
    position: Tensor
    value: Tensor
    scale: Tensor
    converged: Tensor


def maximise(density: Callable[[Bundle], Bundle], position: Tensor, iterations: int, tolerance: float) -> Climbed:
    """Climb from each row of `position`. `density` takes positions to a bundle that begins with a `Point`."""
    count, size = position.shape
    first = density(Bundle.of(position))
    gradient, value = first.gradient, first.log_density
    scaling = (1 / gradient.abs().clamp(min=1)).nan_to_num(1)
    pairs = position.new_zeros(count, min(_MOST_PAIRS, size + 2, max(_ROOM // size, _FEWEST_PAIRS)), size)
    progress = ((scaling * gradient**2).sum(1), torch.ones_like(value), torch.zeros_like(value))
    climb = Bundle.of(Climb(position + scaling * gradient, position, gradient, value, *progress, scaling, pairs, pairs))
    trial, point = Layout.of(position[0]), Layout.of(Point(position[0], gradient[0], value[0]))
    advance, enough = Fixed(_advance), Bundle.shared(position.new_tensor(tolerance))
    for _ in range(iterations):
        climb = advance(climb, density(climb.head(trial)).head(point), enough)
        if sum(calm < _CALM for calm in climb.listed("calm")) <= count // 16:  # among many starts, a few always crawl
            break
    return Climbed(climb.position.clone(), climb.log_density.clone(), climb.scaling.sqrt(), climb.calm >= _CALM)


def _advance(old: Climb, tried: Point, tolerance: Tensor) -> Climb:
    """Take the trial if it gained enough, learn from it if it curved the right way, and choose the next."""
    finite = (tried.log_density.abs() + tried.gradient.abs().sum()) < torch.inf
    better = finite & (tried.log_density >= old.log_density + 1e-4 * old.length * old.promise)
    move, bend = old.trial - old.position, old.gradient - tried.gradient
    overlap = (move * bend).sum()
    curved = better & (overlap > 1e-10 * old.length * old.promise)
    moves, bends = (
        torch.where(curved, torch.cat([earlier[1:], new[None]]), earlier)
        for earlier, new in ((old.moves, move), (old.bends, bend))
    )
    a, c = (old.scaling * bend * bend).sum(), (move * move / old.scaling).sum()
    updated = overlap / (a / old.scaling + bend * bend - a * (move / old.scaling) ** 2 / c)
    scaling = torch.where(curved & (updated > 0) & (updated < torch.inf), updated, old.scaling)
    calm = torch.where(~(old.promise > tolerance) | (old.length < 1e-12), old.calm + 1, 0)
    length = torch.where(curved, (4 * old.length).clamp(max=1), torch.where(better, 3 * old.length, old.length / 5))
    best = Point._make(torch.where(better, new, kept) for new, kept in zip(tried, old[1:4], strict=True))
    direction = _newton_direction(moves, bends, scaling, best.gradient)
    promise = (direction * best.gradient).sum()
    return Climb(best.position + length * direction, *best, promise, length, calm, scaling, moves, bends)


def _newton_direction(moves: Tensor, bends: Tensor, scaling: Tensor, gradient: Tensor) -> Tensor:
    overlaps = moves @ bends.T
    own = overlaps.diagonal()
    upper = overlaps + torch.eye(len(own), dtype=own.dtype, device=own.device) * (own == 0)  # pairs not yet filled
    first = torch.linalg.solve_triangular(upper, moves @ gradient[:, None], upper=True)[:, 0]
    rest = scaling * (gradient - first @ bends)
    second = torch.linalg.solve_triangular(upper.T, (own * first - bends @ rest)[:, None], upper=False)[:, 0]
    return rest + second @ moves
