"""Folding new ratings into a posterior's draws, without the old ratings.

At each draw, a user's traits are Gaussian given the items', with a precision A that depends only on which
items the user rated. Matheron's rule turns a draw given the old ratings into one given the new ones too:
θ' = θ + (A + X'WX)⁻¹ X'W (y + ε - Xθ). That is exact with the other side fixed. Where both are uncertain they
take turns, which shares each surprise between them. The learned priors stay as they were.
"""

from dataclasses import dataclass

import numpy as np
import torch

from pyrometer.inference.posterior import Draws
from pyrometer.models.recommender import model
from pyrometer.models.recommender.catalogue import Catalogue, Ids
from pyrometer.models.recommender.conjugate import SHARED, SIDES, affinity
from pyrometer.models.recommender.ridge import Normals, Ratings
from pyrometer.models.recommender.traits import Side, Traits
from pyrometer.models.restatement import refusal

Pairs = tuple[np.ndarray, np.ndarray]
USER, ITEM = range(2)
BATCH = 50_000  # ratings times draws
SETTLED = 20  # a side with this many times the other's ratings would hardly move, and is left alone


def fold_in(old: Traits, before: Catalogue, after: Catalogue, new: Pairs, rating: np.ndarray, seed: list[int]) -> Draws:
    """The posterior over everyone in `after`, given also a standardised rating of each `new` pair."""
    if departed := [name for name in old.departures if name not in SHARED]:
        raise refusal("update", departed, "Fit all the ratings afresh.")
    random, past = np.random.default_rng(seed), before.pairs()
    traits = _grown(old.user, after.users, random), _grown(old.item, after.items, random)
    joining = random.gamma(model.STEADINESS, 1 / model.STEADINESS, traits[USER][:, len(before.users) :].shape[:2])
    steadiness = np.concatenate([old.steadiness, joining], 1, dtype=np.float32)
    precision = steadiness / old.shared["noise"] ** 2
    noisy = rating + random.standard_normal((len(precision), len(rating))) / np.sqrt(precision[:, new[USER]])
    counts = [np.bincount(past[side], minlength=traits[side].shape[1])[new[side]] for side in (USER, ITEM)]
    turns = []
    for side, name in enumerate(SIDES):
        if (moves := counts[side] <= SETTLED * (counts[1 - side] + 1)).any():
            rows = new[USER][moves], new[ITEM][moves]
            turns.append(_Turn.of(side, traits, old.shared[f"{name}_scale"][:, 0], past, rows, noisy[:, moves]))
    for turn in turns * len(turns):
        turn.take(traits, precision)
    sites = {"user_traits": traits[USER], "item_traits": traits[ITEM], "steadiness": steadiness}
    sites |= {name: old.shared[name][:, 0] for name in SHARED}
    return Draws({name: values[None] for name, values in sites.items()})


def _grown(side: Side, ids: Ids, random: np.random.Generator) -> np.ndarray:
    draws, count, size = side.traits.shape
    return np.concatenate([side.traits, side.newcomers(random.standard_normal((draws, len(ids) - count, size)))], 1)


@dataclass(frozen=True)
class _Turn:
    """One side's part. `owner` and `other` index its ratings, sorted by owner, into `owners` and `others`."""

    side: int
    owners: np.ndarray
    others: np.ndarray
    owner: np.ndarray
    other: np.ndarray
    new: np.ndarray  # where the new ratings lie among them
    start: np.ndarray  # the owners' traits before the update
    scale: np.ndarray
    noisy: np.ndarray  # y + ε, as (draw, new rating)

    @classmethod
    def of(cls, side: int, traits: Pairs, scale: np.ndarray, past: Pairs, new: Pairs, noisy: np.ndarray) -> "_Turn":
        relevant = np.isin(past[side], new[side])
        (owners, owner), (others, other) = (
            np.unique(np.concatenate([past[each][relevant], new[each]]), return_inverse=True)
            for each in (side, 1 - side)
        )
        order = owner.argsort(kind="stable")
        places = order.argsort()[-noisy.shape[1] :]
        return cls(side, owners, others, owner[order], other[order], places, traits[side][:, owners], scale, noisy)

    def take(self, traits: Pairs, precision: np.ndarray) -> None:
        """Move the owners' traits in place. Several draws go at once, as if each had owners of its own."""
        count, sizes = len(self.start), np.bincount(self.owner)
        owner, other = self.owner[self.new], self.other[self.new]
        for draws in np.array_split(np.arange(count), min(count, 1 + count * len(self.owner) // BATCH)):
            start, given = self.start[draws], traits[1 - self.side][draws[:, None], self.others]
            surprise = np.zeros((len(draws), len(self.owner)), np.float32)
            surprise[:, self.new] = self.noisy[draws] - affinity(start.take(owner, 1), given.take(other, 1))
            given[..., 0] = 0  # the surprises are already net of the other side's bias
            starts = torch.from_numpy(np.append(0, np.tile(sizes, len(draws)).cumsum()))
            shifted = self.other + np.arange(len(draws))[:, None] * len(self.others)
            ratings = Ratings(starts.int(), _flat(shifted).int(), _flat(surprise))
            weight = _flat(precision[draws[:, None], self.owners if self.side == USER else self.others])
            weights = (None, weight) if self.side == USER else (weight, None)
            prior = _flat(self.scale[draws, None].repeat(len(self.owners), 1) ** -2).T.contiguous()
            change = Normals(ratings, _flat(given).T, weights[0]).draw(0 * prior, prior, weights[1], spread=0)
            traits[self.side][draws[:, None], self.owners] = start + change.numpy().T.reshape(start.shape)


def _flat(by_draw: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(by_draw).flatten(0, 1)
