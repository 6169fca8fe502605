"""A posterior's draws of the users' and items' traits, arranged for prediction."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pyrometer.inference.posterior import Posterior
from pyrometer.models.gaussian import Gaussians
from pyrometer.models.recommender.catalogue import Catalogue, Ids
from pyrometer.models.recommender.model import STEADINESS
from pyrometer.models.summaries import once

MOST_DRAWS = 400


@dataclass(frozen=True)
class Side:
    """`traits` is (draw, id, trait). `mean`, `slope` and `scale` are the learned prior, as (draw, trait)."""

    traits: np.ndarray
    mean: np.ndarray
    slope: np.ndarray
    scale: np.ndarray

    def newcomers(self, ids: Ids, noise: np.ndarray) -> np.ndarray:
        """Traits from the learned prior, given standard normals as (draw, id, trait)."""
        return ((self.mean + self.slope * ids.idle)[:, None] + self.scale[:, None] * noise).astype(self.traits.dtype)

    def at(self, ids: Ids, places: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The traits at `places`, where one past the end is a newcomer."""
        known = places < len(ids)
        picked = self.traits.take(places * known, axis=1)
        if not known.all():
            picked[:, ~known] = self.newcomers(ids, noise[:, None])
        return picked


@dataclass(frozen=True)
class Traits:
    """`noise` is (draw, 1) and `steadiness` is (draw, user). Ratings here are standardised."""

    user: Side
    item: Side
    noise: np.ndarray
    steadiness: np.ndarray

    def ratings(self, catalogue: Catalogue, user: np.ndarray, item: np.ndarray) -> Gaussians:
        spare_user, spare_item, spare_steadiness = self._spare
        means = affinity(
            self.user.at(catalogue.users, user, spare_user), self.item.at(catalogue.items, item, spare_item)
        )
        known = user < len(catalogue.users)
        steadiness = np.where(known, self.steadiness.take(user * known, axis=1), spare_steadiness)
        return Gaussians(means, self.noise / np.sqrt(steadiness))

    def of_user(self, catalogue: Catalogue, user: int) -> np.ndarray:
        """One user's traits, as (draw, trait)."""
        return self.user.at(catalogue.users, np.array([user]), self._spare[0])[:, 0]

    @cached_property
    def average_items(self) -> np.ndarray:
        """The items' mean traits in one frame, as (trait, item), to which `frames` turns each draw."""
        total = np.zeros(self.item.traits.shape[:0:-1], np.float32)
        for traits, frame in zip(self.item.traits, self.frames, strict=True):
            total += frame.T @ traits.T
        return total / len(self.frames)

    @cached_property
    def frames(self) -> np.ndarray:
        """For each draw, the rotation of the factors that best matches the last draw (Procrustes)."""
        factors = self.item.traits[:, :: 1 + self.item.traits.shape[1] // 20_000, 1:]
        left, _, right = np.linalg.svd(factors.transpose(0, 2, 1) @ factors[-1])
        frames = np.tile(np.eye(self.item.traits.shape[2], dtype=np.float32), (len(factors), 1, 1))
        frames[:, 1:, 1:] = left @ right
        return frames

    @cached_property
    def _spare(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The random numbers behind every newcomer: fixed, so that predictions repeat, and of mean zero."""
        random, (draws, size) = np.random.default_rng(0), self.user.mean.shape
        normals = random.standard_normal((2, draws, size))
        normals -= normals.mean(1, keepdims=True)
        return normals[0], normals[1], random.gamma(STEADINESS, 1 / STEADINESS, (draws, 1)).astype(np.float32)


def affinity(user: np.ndarray, item: np.ndarray) -> np.ndarray:
    """The mean rating, from traits along the last axis."""
    return user[..., 0] + item[..., 0] + np.einsum("...k,...k->...", user[..., 1:], item[..., 1:])


def traits_of(posterior: Posterior) -> Traits:
    return once(posterior, "traits", lambda: _arranged(posterior))


def _arranged(posterior: Posterior) -> Traits:
    def site(name: str) -> np.ndarray:
        return np.ascontiguousarray(posterior.pooled(name, MOST_DRAWS), np.float32)

    user, item = (
        Side(*(site(f"{side}_{part}") for part in ("traits", "mean", "slope", "scale"))) for side in ("user", "item")
    )
    return Traits(user, item, site("noise").reshape(-1, 1), site("steadiness"))
