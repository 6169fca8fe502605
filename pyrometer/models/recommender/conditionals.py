"""Blocked Gibbs for the factorisation: each user's bias and factors as one block, then each item's.

Given the items' traits X, a user's are N(A⁻¹ (w X'y + m / t²), A⁻¹) with A = w X'X + diag(1 / t²), for the user's
precision w and the prior N(m, t²) (Salakhutdinov and Mnih 2008).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Gamma

from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.inference.gibbs import Conditionals
from pyrometer.inference.mcmc.sampler import Plan, Record
from pyrometer.inference.method import Context
from pyrometer.models.recommender import model
from pyrometer.models.recommender.conjugate import SHARED, SIDES
from pyrometer.models.recommender.ridge import Normals, Ratings

BUDGET, FEWEST_SWEEPS = 3.5e9, 50  # for each chain; by 50 sweeps held-out error has levelled off


class FactorChains(Conditionals):
    """`args` are the model's. `priors` holds the model's distribution, element by element, for each of `SHARED`."""

    on_device = True

    def __init__(self, args: tuple[Any, ...], priors: Mapping[str, Any], context: Context) -> None:
        user, item, user_activity, item_activity, rank, rating = args
        self.rank, self.priors, self.context = rank, priors, context
        self.activity = {"user": user_activity.float(), "item": item_activity.float()}
        self.by_user = Ratings.by(user, len(user_activity), item, rating)
        self.by_item = Ratings.by(item, len(item_activity), user, rating)
        self.counts = self.by_user.starts.diff().float()
        self.squares = user.bincount(rating.double() ** 2, len(user_activity)).float()
        # A sweep costs about this many multiplications. Small problems run until they have mixed.
        work = (len(user) + 30 * (len(user_activity) + len(item_activity)) + 50_000) * (rank + 3) ** 2
        self.sweeps = int(np.clip(BUDGET / work, FEWEST_SWEEPS, 8000))
        self.plan = Plan(draws=min(self.sweeps, 1000), max_draws=self.sweeps)

    def start(self, chains: int | None, warmup: int | None) -> None:
        self.states = [self._scattered() for _ in range(chains or 2)]
        warmup = min(self.sweeps * 2 // 5, 200) if warmup is None else warmup
        with self.context.bar("Gibbs warm-up", warmup) as bar:
            for _ in range(warmup):
                for state in self.states:
                    self._sweep(state)
                bar.update()

    def step(self) -> Record:
        for state in self.states:
            self._sweep(state)
        return {name: torch.stack([state[name].t() for state in self.states]) for name in self.states[0]}

    def review(self, kept: Record) -> Diagnostics:
        return Diagnostics(figures={"acceptance": 1.0})

    def _scattered(self) -> Record:
        state = {name: self.priors[name].sample((9,)).median(0).values.float() for name in SHARED}
        for side, activity in self.activity.items():
            state[f"{side}_traits"] = 0.1 * torch.randn(1 + self.rank, len(activity), device=activity.device)
            state[f"{side}_mean"] *= 0.1
            state[f"{side}_slope"] *= 0.1
        return state | {"steadiness": torch.ones_like(self.counts)}

    def _sweep(self, state: Record) -> None:
        normals = Normals(self.by_user, state["item_traits"])
        state["user_traits"] = normals.draw(*self._prior("user", state), state["steadiness"] / state["noise"] ** 2)
        misfit = (self.squares + normals.misfit(state["user_traits"])).clamp(min=1e-6 * self.squares)
        state["steadiness"] = Gamma(
            model.STEADINESS + self.counts / 2, model.STEADINESS + misfit / (2 * state["noise"] ** 2)
        ).sample()
        self._draw_scale("noise", state, state["steadiness"] @ misfit, len(self.by_user.values))
        self._rescale_noise(state)
        normals = Normals(self.by_item, state["user_traits"], state["steadiness"] / state["noise"] ** 2)
        state["item_traits"] = normals.draw(*self._prior("item", state))
        for side in SIDES:
            self._draw_prior(side, state)

    def _rescale_noise(self, state: Record) -> None:
        """Move the common noise with each user's own held fixed, which the ratings cannot see."""
        old, steadiness = state["noise"], state["steadiness"]
        new = old * Gamma(model.STEADINESS * len(steadiness), model.STEADINESS * steadiness.sum()).sample().sqrt()
        self._accept("noise", state, new, (new / old).log())
        state["steadiness"] = steadiness * (state["noise"] / old) ** 2

    def _prior(self, side: str, state: Record) -> tuple[Tensor, Tensor]:
        mean = torch.addr(state[f"{side}_mean"][:, None], state[f"{side}_slope"], self.activity[side])
        return mean, state[f"{side}_scale"] ** -2

    def _draw_prior(self, side: str, state: Record) -> None:
        activity, scale = self.activity[side], state[f"{side}_scale"]
        residual = state[f"{side}_traits"] - self._prior(side, state)[0]
        for name, column in ((f"{side}_mean", torch.ones_like(activity)), (f"{side}_slope", activity)):
            old, precision, score = state[name], column @ column / scale**2, residual @ column / scale**2
            # The proposal is the conditional under N(0, 1), which is proper even if the column is all zero.
            new = (score + precision * old) / (precision + 1) + torch.randn_like(old) * (precision + 1).rsqrt()
            self._accept(name, state, new, (new**2 - old**2) / 2)
            residual.addr_(old - state[name], column)
        self._draw_scale(f"{side}_scale", state, residual.square().sum(1), len(activity))

    def _draw_scale(self, name: str, state: Record, squares: Tensor, count: int) -> None:
        """The sd of `count` Gaussians. The proposal is the conditional under a prior of 1 / sd."""
        new = Gamma(torch.full_like(squares, count / 2), squares / 2).sample().rsqrt()
        self._accept(name, state, new, (new / state[name]).log())

    def _accept(self, name: str, state: Record, new: Tensor, correction: Tensor) -> None:
        """Metropolis-Hastings turns a conjugate draw into one under whatever prior the model has."""
        prior, old = self.priors[name], state[name]
        before, after = prior.log_prob(torch.stack([old, new]))
        accept = prior.support.check(new) & (torch.rand_like(old).log() < after - before + correction)
        state[name] = torch.where(accept, new, old)
