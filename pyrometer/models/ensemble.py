"""How a Bayesian network is trained: a guide for each fold of the units, stopped on those left out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from torch import nn

from pyrometer.data.records import stored
from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.diagnostics.holdout import review_calibration
from pyrometer.errors import InputError
from pyrometer.guides import Guide
from pyrometer.inference.method import Context, Method, Outcome, reseed
from pyrometer.inference.posterior import Draws
from pyrometer.inference.problem import Problem
from pyrometer.inference.scenario import Scenario
from pyrometer.inference.svi.approximation import Approximation, as_chain
from pyrometer.inference.svi.method import SVI
from pyrometer.models.networks import Weights

FOLDS = 5
_DRAWS = 40  # of each member
_SCORED_DRAWS = 4
_SCORED_EVERY = 3  # windows


class Fold(NamedTuple):
    """The problem without some units, their data, and how well draws of the weights predict them."""

    problem: Problem
    held: Any
    score: Callable[[Weights], float]


class NetworkScenario(Scenario, Protocol):
    def network(self) -> nn.Module:
        """A new network, whose random weights are where a guide starts."""

    def fold(self, data: Any, number: int, seed: int, batch: int) -> Fold:
        """One of the `FOLDS` that `held_out` makes of the units, on mini-batches."""


def held_out(units: int, number: int, seed: int) -> np.ndarray:
    """Whether each unit is left out of this fold. With fewer units than folds, they take turns."""
    folds = min(FOLDS, units)
    return np.random.default_rng(seed).permutation(units) % folds == number % folds


@stored("ensemble")
@dataclass(frozen=True)
class Ensemble:
    """An even mixture of `members` guides, each from its own start and without its own fifth of the units.

    Every unit is trained on, and yet each member is stopped, and its calibration measured, on units that it
    has not seen. One guide sits in one of the posterior's many modes, so the mixture also has a truer spread
    (Lakshminarayanan, Pritzel and Blundell 2017). Each member is a chain of the draws.
    """

    method: SVI
    members: int

    def __post_init__(self) -> None:
        if not (isinstance(self.members, int | np.integer) and self.members >= 1):
            raise InputError(f"members must be a whole number of at least 1, not {self.members!r}.")
        if not isinstance(self.method.batch_size, int | None):
            raise InputError(f"batch_size must be one whole number here, not {self.method.batch_size!r}.")

    @property
    def name(self) -> str:
        return self.method.name

    @property
    def description(self) -> str:
        return f"early-stopped ensemble of {self.members} {self.name}"

    def run(self, problem: Problem, context: Context) -> Outcome:
        scenario = cast(NetworkScenario, problem.scenario)
        outcomes, pits = [], []
        for number in range(self.members):
            fold = scenario.fold(problem.data, number, context.seed, cast(int, self.method.batch_size))
            seed = int(np.random.SeedSequence([context.seed, number]).generate_state(1)[0])
            outcomes.append(self._member(scenario, fold, replace(context, seed=seed), number))
            pits.append(scenario.pit(outcomes[-1].posterior, fold.held))
            if "interrupted" in outcomes[-1].diagnostics.codes:
                break
        chains, last = [outcome.posterior.draws() for outcome in outcomes], outcomes[-1]
        problems = dict.fromkeys(each for one in outcomes for each in one.diagnostics.problems)
        note = f"This is an {self.description}: each member trains without a fold of the data, and stops on it."
        found = replace(last.diagnostics, problems=tuple(problems)) + Diagnostics(notes=(note,))
        # A member's own checks see one fold and the output's bias, which says nothing of the mixture of them all.
        found += check(
            found.codes & {"unchecked", "check_skipped", "point_estimate"},
            "unchecked",
            "A network's posterior could not be checked against a reference. Judge it by held-out calibration.",
        )
        return replace(
            last,
            posterior=Draws({name: np.concatenate([each[name] for each in chains]) for name in chains[0]}),
            diagnostics=found + _review(np.concatenate(pits)),
            check_seconds=sum(outcome.check_seconds for outcome in outcomes),
        )

    def _member(self, scenario: NetworkScenario, fold: Fold, context: Context, number: int) -> Outcome:
        with context.isolated():
            start = {name: each.detach() for name, each in scenario.network().named_parameters()}
            method = replace(
                self.method,
                batch_size=None,
                init=start | dict(self.method.init or {}),
                monitor=self.method.monitor or _Monitor(fold.score),
                checkpoint=self.method.checkpoint and f"{self.method.checkpoint}.{number}",
            )
            outcome = method.run(fold.problem, context)
        guide = cast(Approximation, outcome.posterior)
        drawn = guide.sample(guide.sites, 1 if guide.guide.is_point else _DRAWS, stream=2)
        return replace(outcome, posterior=Draws(as_chain({name: v.float() for name, v in drawn.items()})))


def ensembles(training: SVI, members: int) -> dict[str, Method]:
    """The `methods` of a network's scenario. `map` is the point estimate to compare with, so it has one member."""
    mixed = Ensemble(replace(training, patient=True), members)
    return {"auto": mixed, "svi": mixed, "map": Ensemble(replace(mixed.method, guide="map"), 1)}


@dataclass
class _Monitor:
    score: Callable[[Weights], float]
    calls: int = 0

    def __call__(self, guide: Guide) -> float | None:
        self.calls += 1
        if self.calls % _SCORED_EVERY:
            return None
        reseed(0, guide.space.device)  # the same noise each time, so that scores differ only as the guide does
        draws = [guide.sample_sites()[0] for _ in range(_SCORED_DRAWS)]
        return self.score({name: torch.stack([each[name] for each in draws]).cpu() for name in draws[0]})


def _review(pit: np.ndarray) -> Diagnostics:
    if not len(pit):
        return Diagnostics()
    inside = float(np.mean((pit >= 0.05) & (pit <= 0.95)))
    note = f"On data held out from each member, 90% intervals hold {inside:.0%} of the outcomes."
    return review_calibration(pit) + Diagnostics(notes=(note,), figures={"held_out_coverage": inside})
