"""Many small ridge regressions at once: each user's traits given the items', or the reverse.

LAPACK takes small matrices one at a time. Here the regressions lie along the last axis instead, so each step
of the Cholesky factorisation is one vector operation over all of them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


@dataclass(frozen=True)
class Ratings:
    """Ratings sorted by their owner: owner n's lie from `starts[n]` to `starts[n + 1]`."""

    starts: Tensor
    other: Tensor
    values: Tensor

    @classmethod
    def by(cls, owner: Tensor, count: int, other: Tensor, values: Tensor) -> "Ratings":
        order = owner.argsort(stable=True)
        starts = torch.cat([owner.new_zeros(1), owner.bincount(minlength=count).cumsum(0)])
        return cls(starts.int(), other[order].int(), values[order].float())

    def sums(self, table: Tensor, weights: Tensor | None = None) -> Tensor:
        """For each owner, the sum of the columns of `table` that its ratings point to."""
        rows = table.T.contiguous()
        summed = embedding_bag(
            self.other, rows, self.starts, mode="sum", per_sample_weights=weights, include_last_offset=True
        )
        return summed.T.contiguous()


class Normals:
    """The normal equations of rating - other's bias ~ own bias + own factors · other's factors.

    `other` is (trait, other) and `weight` is each other's precision. `rows[i]` holds row i of X'X from the
    diagonal on, then X'y, as (entry, owner).
    """

    def __init__(self, ratings: Ratings, other: Tensor, weight: Tensor | None = None) -> None:
        size = len(other)
        design = torch.cat([torch.ones_like(other[:1]), other[1:], -other[:1]])
        weighted = design if weight is None else design * weight
        self.lengths = list(range(size + 1, 0, -1))
        products = other.new_empty(sum(self.lengths), other.shape[1])
        for place, part in enumerate(products.split(self.lengths)):
            torch.mul(design[place:], weighted[place], out=part)
        self.packed = ratings.sums(products)
        rated = ratings.sums(weighted, ratings.values)
        rated[-1] *= 2
        self.packed[torch.tensor(self.lengths).cumsum(0) - 1] += rated
        *self.rows, self.constant = self.packed.split(self.lengths)

    def misfit(self, own: Tensor) -> Tensor:
        """Each owner's sum of squared residuals, less that of its squared ratings."""
        point = torch.cat([own, -torch.ones_like(own[:1])])
        total = self.constant[0].clone()
        for place, row in enumerate(self.rows):
            total += own[place] * (2 * (row * point[place:]).sum(0) - row[0] * own[place])
        return total

    def draw(self, mean: Tensor, precision: Tensor, weight: Tensor | None = None, spread: float = 1) -> Tensor:
        """Each owner's traits under the prior N(mean, 1 / precision): a draw, or at `spread` 0 the mean.

        `weight` is each owner's precision. Without one, the equations are used up.
        """
        rows = self.rows if weight is None else (self.packed * weight).split(self.lengths)[:-1]
        for place, row in enumerate(rows):
            # The data's share of a pivot is never negative, though rounding can make it so.
            row[0].clamp_(min=0).add_(precision[place])
            row[-1].add_(precision[place] * mean[place])
            row.mul_(row[0].rsqrt())
            for ahead, later in enumerate(rows[place + 1 :], 1):
                later.addcmul_(row[ahead:], row[ahead], value=-1)
        own = torch.randn_like(mean).mul_(spread)
        for place, row in reversed(list(enumerate(rows))):
            own[place].add_(row[-1]).sub_((row[1:-1] * own[place + 1 :]).sum(0)).div_(row[0])
        return own
