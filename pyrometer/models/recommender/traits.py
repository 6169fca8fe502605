"""A posterior's draws of the users' and items' traits, arranged for prediction."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.distributions import Gamma, Normal

from pyrometer.inference.method import Context
from pyrometer.inference.posterior import Posterior, Sites
from pyrometer.models.gaussian import Gaussians
from pyrometer.models.recommender.catalogue import Catalogue
from pyrometer.models.recommender.conjugate import SIDES, affinity, check_form
from pyrometer.models.restatement import bare, gaussians, laws_at

LOCAL = ("user_traits", "item_traits", "steadiness")
MOST_DRAWS = 400


@dataclass(frozen=True)
class Side:
    """`traits` is (draw, id, trait). `prior` is the model's distribution of a newcomer's."""

    traits: np.ndarray
    prior: Any

    def newcomers(self, noise: np.ndarray) -> np.ndarray:
        """Traits from the learned prior, given standard normals as (draw, id, trait)."""
        if isinstance(normal := bare(self.prior), Normal):
            return (normal.loc.numpy() + normal.scale.numpy() * noise).astype(self.traits.dtype)
        return _drawn(self.prior, noise.shape[:2])

    def at(self, places: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The traits at `places`, where one past the end is a newcomer."""
        known = places < self.traits.shape[1]
        picked = self.traits.take(places * known, axis=1)
        if not known.all():
            picked[:, ~known] = self.newcomers(noise[:, None])
        return picked


class Traits:
    """`shared` holds all but the `LOCAL` sites, as (draw, 1, ...). Ratings here are standardised."""

    def __init__(self, posterior: Posterior, model: Callable[..., None], catalogue: Catalogue, rank: int) -> None:
        def site(name: str) -> np.ndarray:
            return np.ascontiguousarray(posterior.pooled(name, MOST_DRAWS), np.float32)

        self.model, self.rank, self.steadiness = model, rank, site("steadiness")
        first = torch.zeros(1, dtype=torch.long)
        args = first, first, torch.tensor([catalogue.users.idle]), torch.tensor([catalogue.items.idle]), rank, first
        self.shared = {name: site(name)[:, None] for name in laws_at({}, model, *args).keys() - {*LOCAL, "rating"}}
        priors = laws_at({name: torch.from_numpy(each) for name, each in self.shared.items()}, model, *args)
        self.user, self.item = (Side(site(f"{side}_traits"), priors[f"{side}_traits"]) for side in SIDES)
        # The random numbers behind every newcomer: fixed, so that predictions repeat, and of mean zero.
        random, draws, law = np.random.default_rng(0), len(self.steadiness), priors["steadiness"]
        self.normals = random.standard_normal((2, draws, 1 + rank))
        self.normals -= self.normals.mean(1, keepdims=True)
        self.new_steadiness = (
            random.gamma(law.concentration.numpy(), 1 / law.rate.numpy(), (draws, 1)).astype(np.float32)
            if isinstance(law, Gamma)
            else _drawn(law, (draws, 1))
        )

    @cached_property
    def departures(self) -> list[str]:
        """The sites at which the model is not of the conjugate form."""
        return check_form(self.model, self.rank)[1]

    def ratings(self, user: np.ndarray, items: np.ndarray) -> Gaussians:
        """By one user, or a user for each, of items with these traits (draw, item, trait)."""
        users, known = self.user.at(user, self.normals[0]), user < self.steadiness.shape[1]
        steadiness = np.where(known, self.steadiness.take(user * known, axis=1), self.new_steadiness)
        if "rating" not in self.departures:
            return Gaussians(affinity(users, items), self.shared["noise"] / np.sqrt(steadiness))
        local = dict(zip(LOCAL, (users, items, steadiness), strict=True))
        return gaussians(paired_laws(self.model, self.shared | local), "rating")

    @cached_property
    def average_items(self) -> np.ndarray:
        """The items' mean traits on common axes, as (trait, item), to which `rotations` turns each draw."""
        total = np.zeros(self.item.traits.shape[:0:-1], np.float32)
        for traits, rotation in zip(self.item.traits, self.rotations, strict=True):
            total += rotation.T @ traits.T
        return total / len(self.rotations)

    @cached_property
    def rotations(self) -> np.ndarray:
        """For each draw, the rotation of the factors that best matches the last draw (Procrustes)."""
        factors = self.item.traits[:, :: 1 + self.item.traits.shape[1] // 20_000, 1:]
        left, _, right = np.linalg.svd(factors.transpose(0, 2, 1) @ factors[-1])
        rotations = np.tile(np.eye(self.item.traits.shape[2], dtype=np.float32), (len(factors), 1, 1))
        rotations[:, 1:, 1:] = left @ right
        return rotations


def paired_laws(model: Callable[..., None], values: Sites) -> dict[str, Any]:
    """The model's distributions where the nth item is rated by the nth user, or by the only one."""
    (users, size), items = values["user_traits"].shape[-2:], values["item_traits"].shape[-2]
    item, activity = torch.arange(items), (torch.full([count], torch.nan) for count in (users, items))
    given = {name: torch.tensor(each) for name, each in values.items()}
    return laws_at(given, model, item % users, item, *activity, size - 1)


def _drawn(law: Any, shape: tuple[int, ...]) -> np.ndarray:
    with Context().isolated():
        return law.expand(shape).sample().float().numpy()
