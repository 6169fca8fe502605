"""What all samplers share: draw until the chains have mixed, within a budget, then check them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrometer.diagnostics.convergence import R_HAT_LIMIT, mixing_and_spread, review_mixing, suspects
from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.errors import InputError
from pyrometer.inference import budgets
from pyrometer.inference.method import Context, Outcome, identified, symmetries
from pyrometer.inference.posterior import Draws, Posterior, Sites
from pyrometer.inference.problem import Problem

Record = dict[str, Tensor]
_GLANCED, _CHECKED = 6, 100  # scalars
FEWEST_EFFECTIVE = 400  # what a run of a fixed length must reach (Vehtari et al. 2021)
_LONGEST_FOR_SPREAD = 12  # times the first draws
_NEARLY, _OVERTIME = 1.03, 4  # a cheap run that ends with an R-hat under the first may be so many times as long
_APART = 1.1  # an R-hat above this may mean separate modes
CAUSES = {"improper", "discontinuous", "step_collapsed", "model_raises", "density_undefined", "precision"}
_SWITCHING = (
    "The model's components can switch labels. The checks and summary() put them in one order; "
    "the draws keep the labels as sampled."
)


@dataclass(frozen=True)
class Plan:
    """A sampler's defaults for one problem, each for a chain: first draws, most draws, and thinning."""

    draws: int = 500
    max_draws: int = 8000
    thin: int = 1


class Chains(Protocol):
    """Warmed-up chains that move together. Subclass it to inherit the defaults."""

    tier: str = "direct"
    reason: str = ""
    plan: Plan = Plan()
    superchains: int = 0  # groups of chains that each began at one point, if there are any
    gives_up: bool = False  # whether draws that cannot pass are of no use, so that the run should end early

    def step(self) -> Record:
        """Make one transition. Returns what to keep of it, each (chain, ...), in tensors never reused."""

    def next_draws(self, most: int, thin: int) -> Record:
        """The next few draws as (chain, draw, ...): at least one, and so few that Ctrl-C need not wait long."""
        for _ in range(thin):
            record = self.step()
        return {name: values[:, None] for name, values in record.items()}

    def sites(self, kept: Record) -> Sites:
        """The model's sites as (chain, draw, ...), from records stacked as (chain, draw, ...)."""
        return {name: values.numpy(force=True) for name, values in kept.items()}

    def posterior(self, sites: Sites) -> Posterior:
        return Draws(sites)

    def review(self, kept: Record) -> Diagnostics:
        """The checks that are particular to this sampler."""
        return Diagnostics()

    def retuned(self, kept: Record) -> bool:
        """Change the settings if these draws show them to be wrong. If it does, the draws are dropped."""
        return False

    def join(self, kept: Record) -> bool:
        """Add jumps between the modes in which these draws sit apart. If it does, the draws are dropped."""
        return False

    def exhausted(self) -> bool:
        """Whether the work done so far rules out a longer run, whatever the number of draws."""
        return False

    def has_spare(self) -> bool:
        """Whether so little of its budget is spent that a run may go past its usual length."""
        return False


@dataclass(frozen=True, kw_only=True)
class Sampler(ABC):
    """Settings that every sampler takes. Those left as None are chosen for the problem.

    chains: how many run side by side.
    draws: how many each chain keeps. Left out, the run goes on until rank R-hat is at most `r_hat` and bulk
        and tail ESS are at least `ess` (1,000), or until each chain has `max_draws`. Looser values end it sooner,
        but `ok` still needs 1.01 and 400.
    warmup: iterations of adaptation, which are not kept.
    thin: keep one draw in this many.
    """

    chains: int | None = None
    draws: int | None = None
    warmup: int | None = None
    thin: int | None = None
    ess: float | None = None
    r_hat: float = field(default=R_HAT_LIMIT)
    max_draws: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("chains", 1), ("draws", 1), ("warmup", 0), ("thin", 1), ("max_draws", 1)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | np.integer) and value >= least):
                raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")

    @abstractmethod
    def start(self, problem: Problem, context: Context) -> Chains:
        """Spread the chains out and warm them up."""

    def run(self, problem: Problem, context: Context) -> Outcome:
        return self.draw(self.start(problem, context), problem, context)

    def draw(self, chains: Chains, problem: Problem, context: Context, r_hat: float = R_HAT_LIMIT) -> Outcome:
        """`r_hat` is the loosest limit that its verdict may have."""
        ess = self.ess if self.ess is not None else FEWEST_EFFECTIVE if self.draws else 1000
        most = self.draws or self.max_draws or chains.plan.max_draws
        goal = self.draws or min(chains.plan.draws, most)
        overtime = not (self.draws or self.max_draws)
        records: list[Record] = []
        while True:
            finished = self._extend(chains, records, goal, context)
            kept = {name: torch.cat([record[name] for record in records], 1) for name in records[0]}
            records = [kept]
            if finished and chains.retuned(kept):
                records.clear()
                continue
            sites = chains.sites(kept)
            size = sum(values.size for values in sites.values()) / _length(records)
            most = min(most, int(budgets.SAMPLER_VALUES / size))
            last = not finished or goal >= most or chains.exhausted()
            table = self._mixing(identified(problem, sites), ess, last, chains.superchains)
            mixed = review_mixing(table, ess, self.r_hat)
            if "r_hat" in mixed.codes and not last and mixed.figures["r_hat"] > _APART and chains.join(kept):
                records.clear()
                continue
            nearly = mixed.codes <= {"r_hat", "ess"} and mixed.figures.get("r_hat", np.inf) < _NEARLY
            if finished and goal >= most and overtime and not mixed.ok and nearly and chains.has_spare():
                most, overtime, last = _OVERTIME * most, False, False
            if mixed.ok or last or (chains.gives_up and _out_of_reach(mixed, ess, most / goal)):
                break
            if "spread_unsettled" in mixed.codes:  # an infinite variance never settles
                most = min(most, max(goal + 1, _LONGEST_FOR_SPREAD * chains.plan.draws))
            most = min(most, int(budgets.SAMPLER_VALUES / size))
            goal = min(most, int(goal * self._growth(mixed, ess)) + 1)
        stopped = check(finished, "interrupted", f"Interrupted after {_length(records)} draws a chain, which are kept.")
        mixed = review_mixing(table, max(ess, FEWEST_EFFECTIVE), min(self.r_hat, r_hat))
        own, posterior = chains.review(kept), chains.posterior(sites)
        # A cause goes before its symptoms.
        diagnostics = stopped + (own + mixed if own.codes & CAUSES else mixed + own)
        if switching := symmetries(problem, sites):
            posterior, diagnostics = Draws(sites, symmetries=switching), diagnostics + Diagnostics(notes=(_SWITCHING,))
        return Outcome(posterior, diagnostics, chains.tier, chains.reason)

    def _mixing(self, draws: Sites, ess: float, last: bool, superchains: int) -> pd.DataFrame:
        """Ranking every scalar takes time, so a look at the likeliest culprits comes first."""
        if sum(values[0, 0].size for values in draws.values()) > _CHECKED // 2:
            draws = suspects(draws, _CHECKED)
            glance = mixing_and_spread(dict(list(draws.items())[:_GLANCED]), superchains)
            if not last and not review_mixing(glance, ess, self.r_hat).ok:
                return glance
        return mixing_and_spread(draws, superchains)

    def _extend(self, chains: Chains, records: list[Record], goal: int, context: Context) -> bool:
        """Draw until each chain has `goal` draws. False if Ctrl-C came first."""
        drawn = _length(records)
        try:
            with context.bar(f"{type(self).__name__} draws", goal - drawn) as bar:
                while drawn < goal and (self.draws or drawn < 50 or not chains.exhausted()):
                    records.append(chains.next_draws(goal - drawn, self.thin or chains.plan.thin))
                    drawn += (count := _length(records[-1:]))
                    bar.update(count)
        except KeyboardInterrupt:
            if not records:
                raise
            return False
        return True

    def _growth(self, mixed: Diagnostics, ess: float) -> float:
        """How much longer the run should be: ESS grows with its length, and R-hat - 1 falls with it."""
        if not mixed.figures or "spread_unsettled" in mixed.codes:
            return 2.5
        least = max(min(mixed.figures["ess_bulk"], mixed.figures["ess_tail"]), 1)
        short = max(ess / least, (mixed.figures["r_hat"] - 1) / max(self.r_hat - 1, 1e-9))
        return float(np.clip(1.2 * short, 1.4, 4))


def _length(records: list[Record]) -> int:
    return sum(next(iter(record.values())).shape[1] for record in records)


def _out_of_reach(mixed: Diagnostics, ess: float, room: float) -> bool:
    """Whether a run `room` times as long would still fall short of `ess`, three times over."""
    return "ess_bulk" in mixed.figures and 3 * room * mixed.figures["ess_bulk"] < ess
