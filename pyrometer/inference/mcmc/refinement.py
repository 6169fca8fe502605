"""A step that is halved where it would be too long, so that a funnel's neck need not set the step everywhere.

This is the deterministic WALNUTS of Bou-Rabee, Carpenter, Kleppe and Liu (2026). A step is taken in 1, 2, 4, ... parts,
until its energy error is small. That is reversible only if the way back would take no fewer parts. So the way back is
tried, and where it would take fewer, the trajectory ends as it does at a hard bound.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyrometer.inference.engine import CachedKernel, Packed
from pyrometer.inference.engine.control import State, unless, until
from pyrometer.inference.mcmc.trajectory import Tree, is_wall

_TOLERANCE = 1.0  # nats
_MOST_PARTS = 64


class Search(NamedTuple):
    """How a chain's step is being divided."""

    glides: Tensor  # for the next attempt, alike for all chains
    next_parts: Tensor
    most_parts: Tensor
    parts: Tensor  # of this chain's last attempt
    passed: Tensor  # whether that one's error was small
    settled: Tensor
    whole: Tensor  # it was settled with no halving


def _opened(glides: Tensor, most_parts: Tensor) -> Search:
    zero = torch.zeros_like(most_parts)
    return Search(zero + glides, zero + 1, most_parts, zero, zero > 0, most_parts < 1, zero == 0)


def forwards(start: Tree, glides: Tensor) -> Search:
    return _opened(glides, torch.where(start.stopped, 0, torch.full_like(start.energy, _MOST_PARTS)))


def backwards(forth: Search, end: Tree, glides: Tensor) -> Search:
    return _opened(glides, torch.where(end.stopped, 0, forth.parts / 2))


def judged(search: Search, start: Tree, end: Tree) -> Search:
    small = ((end.energy - start.last_energy).abs() < _TOLERANCE) | is_wall(end.log_density, end.last_force)
    parts = torch.where(search.settled, search.parts, search.next_parts)
    passed = torch.where(search.settled, search.passed, small)
    settled = search.settled | passed | (parts >= search.most_parts)
    following = (2 * search.glides + 1, 2 * search.next_parts, search.most_parts)
    return Search(*following, parts, passed, settled, parts <= 1)


def divided(start: Tree, search: Search) -> Tree:
    return start._replace(step_size=start.step_size / search.next_parts, stopped=search.settled)


def replaced(search: Search, old: Tree, new: Tree) -> Tree:
    return Tree._make(torch.where(search.settled, kept, tried) for kept, tried in zip(old, new, strict=True))


def turned_round(start: Tree, end: Tree) -> Tree:
    return end._replace(step_size=start.step_size, last_momentum=-end.last_momentum)


def checked(start: Tree, end: Tree, forth: Search, back: Search) -> Tree:
    """A step that had to be halved counts as rejected in the tuning of its size."""
    return end._replace(
        step_size=start.step_size,
        stopped=end.stopped | back.passed,
        acceptance=torch.where(forth.whole, end.acceptance, 0),
        refinements=torch.where(forth.whole, 0, 3 * forth.parts - 3),
    )


class Refined:
    """`advance(tree, glides, *given)`, which gives the one-point tree after `tree`, with its step refined."""

    def __init__(self, advance: Callable[..., Packed]) -> None:
        self.advance = advance
        self.forwards, self.backwards = CachedKernel(forwards), CachedKernel(backwards)
        self.divided, self.judged, self.replaced = CachedKernel(divided), CachedKernel(judged), CachedKernel(replaced)
        self.turned_round, self.checked = CachedKernel(turned_round), CachedKernel(checked)

    def __call__(self, start: Packed, glides: Packed, *given: Packed) -> Packed:
        forth, end = self._searched(self.forwards(start, glides), start, given)

        def reversible() -> Packed:
            back, _ = self._searched(self.backwards(forth, end, glides), self.turned_round(start, end), given)
            return self.checked(start, end, forth, back)

        return unless(forth, "whole", end, reversible)

    def _searched(self, search: Packed, start: Packed, given: State) -> State:
        def halved(search: Packed, old: Packed) -> State:
            new = self.advance(self.divided(start, search), search, *given)
            return self.judged(search, start, new), self.replaced(search, old, new)

        end = self.advance(start, search, *given)
        return until("settled", halved, self.judged(search, start, end), end)
