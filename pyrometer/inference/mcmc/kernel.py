"""A Markov kernel's runs: many transitions at a time, with each chain's step size tuned on the way or held."""

from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrometer.guides.whitening import Whitening
from pyrometer.inference import budgets
from pyrometer.inference.engine import CachedKernel, Layout, Packed, Routine
from pyrometer.inference.engine.control import State, repeated
from pyrometer.inference.mcmc.jumps import Joinable
from pyrometer.inference.mcmc.sampler import Record
from pyrometer.inference.posterior import Sites
from pyrometer.inference.target.density import Target

_BLOCK_VALUES = 8_000_000  # numbers recorded at a time


class Move(NamedTuple):
    """The `Point` that a chain is at after a transition, and that transition's chance of acceptance."""

    position: Tensor
    gradient: Tensor
    log_density: Tensor
    acceptance: Tensor


class Tuning(NamedTuple):
    step_size: Tensor
    iteration: Tensor


class Goal(NamedTuple):
    """The acceptance to aim for, and how hard. A gain of 0 holds the step size."""

    acceptance: Tensor
    gain: Tensor


def tune(tuning: Tuning, move: Move, goal: Goal) -> Tuning:
    """A step of Robbins and Monro (1951) on the log step size. An acceptance of NaN says nothing, and shrinks it."""
    miss = torch.where(move.acceptance >= 0, move.acceptance - goal.acceptance, -0.1)
    return Tuning(tuning.step_size * (goal.gain * miss / (1 + tuning.iteration / 2).sqrt()).exp(), tuning.iteration + 1)


class Run(NamedTuple):
    """The states that chains went through, as (chain, draw, field)."""

    layout: Layout
    history: Tensor

    @classmethod
    def joined(cls, runs: Sequence["Run"]) -> "Run":
        return cls(runs[0].layout, torch.cat([run.history for run in runs], 1)) if len(runs) > 1 else runs[0]

    def field(self, name: str) -> Tensor:
        return self.layout.field(self.history, name)


def scalar(value: float, like: Tensor) -> Packed:
    return Packed.shared(like.new_tensor(value))


class KernelChains(Joinable):
    """Chains that move by a transition with a step size and a metric, which `Warmup` fits."""

    acceptance: float  # the rate to aim for
    iterations_a_step = 1  # how many of its iterations go as far as one of NUTS
    smooth = True  # whether the density's gradient tells of its shape, which it does not where that jumps
    widest = torch.inf  # the greatest sd that the metric leaves, where that bounds a useful move
    gives_up = True
    recorded: tuple[str, ...] = ("position", "log_density", "acceptance")
    step_size: Tensor
    metric: Whitening

    def __init__(self, target: Target, state: Packed, lanes: int) -> None:
        self.target, self.state, self.lanes, self.native = target, state, lanes, False
        self.tier, self.reason, self.count = target.evaluate.tier, target.evaluate.reason, len(state.log_density)
        self._routines: dict[Hashable, tuple[Routine, Layout]] = {}
        self._tune = CachedKernel(tune)
        self._move, self._step_size = Layout.of(blank_move(target)), Layout.of(torch.zeros(()))
        self.gradients, self.length = 0.0, 1.0  # in all, and lately in one transition, for the slowest chain

    @abstractmethod
    def transition(self) -> Any:
        """A new `transition(point, step_size, *settings, *conditions)`. It `gives` fields that begin as a `Move`'s."""

    @property
    def form(self) -> Hashable:
        """What a transition is compiled for."""
        return tuple(each.shape for each in self.metric)

    def settings(self, depth_cut: int) -> State:
        """What `transition` takes after the step size. `depth_cut` falls to 0 as the metric becomes trustworthy."""
        return (Packed.shared(self.metric),)

    def lengths(self, run: Run) -> Tensor:
        """The gradients that each of a run's kept transitions took."""
        return torch.ones_like(run.field("acceptance"))

    def stalls(self, run: Run) -> bool:
        """Whether a window's states show that no more tuning will help."""
        return False

    def exhausted(self, share: float = 1) -> bool:
        """Whether it has spent this share of its budget."""
        return self.gradients * self.cost > share * self.budget

    def has_spare(self) -> bool:
        return self.native and not self.exhausted(0.15)

    @property
    def budget(self) -> float:
        return budgets.SAMPLING / 2

    @property
    def step_work(self) -> float:
        """Of one chain's step, but for its metric."""
        own = budgets.LATENT * self.target.size // self.target.speed
        return self.target.work + own + (budgets.NATIVE_CALL if self.native else budgets.CALL)

    @property
    def cost(self) -> float:
        """Of one step of every chain. Groups on threads of their own count as one."""
        work = self.step_work + (2 * self.metric.factor.numel() + 4 * self.metric.basis.numel()) / self.target.speed
        threads = torch.get_num_threads() if self.native else min(torch.get_num_threads(), 2 if self.lanes else 1)
        return work * max(self.count / threads, self.lanes)

    @property
    def interleaved(self) -> bool:
        """Whether `between` must go before each kept transition."""
        return self.jumps is not None

    def between(self, state: Packed) -> Packed:
        return self.jump(state)

    def _thinned(self, transition: Any, state: State, given: State) -> State:
        thin, goal, *settings = given

        def step(last: Packed, tuning: Packed) -> State:
            new = transition(last.head(self.target.point), tuning.head(self._step_size), *settings)
            return new, self._tune(tuning, new.head(self._move), goal)

        return repeated(thin, step, *state)

    def blocks(self, draws: int, thin: int = 1, gain: float = 0, depth_cut: int = 0) -> Iterator[Run]:
        """Move the chains on, a second or so at a time. With a `gain`, each tunes its own step size."""
        if self.form not in self._routines:
            transition = self.transition()
            self._routines[self.form] = (Routine(partial(self._thinned, transition), self.lanes), transition.gives)
        like, (routine, gives) = self.step_size, self._routines[self.form]
        tuning = Packed.of(Tuning(like, torch.zeros_like(like)))
        goal = Packed.shared(Goal(*like.new_tensor([self.acceptance, gain])))
        given = (scalar(thin, like), goal, *self.settings(depth_cut))
        while draws:
            most = min(budgets.BLOCK / (self.cost * self.length * thin), _BLOCK_VALUES / (gives.size * self.count))
            count = 1 if self.interleaved else min(draws, max(int(most), 1))
            point = (self.between(self.state) if self.interleaved else self.state).head(self.target.point).flat
            start = Packed(gives, torch.cat([point, point.new_zeros(gives.size - len(point), self.count)]))
            (self.state, tuning), history = routine((start, tuning), (*given, *self.target.conditions), count)
            self.step_size, self.native, run = tuning.step_size, routine.is_native, Run(gives, history)
            self.length = max(self.lengths(run).amax(0).mean().item(), 1)
            self.gradients, draws = self.gradients + self.length * count * thin, draws - count
            yield run

    def next_draws(self, most: int, thin: int) -> Record:
        run = next(self.blocks(most, thin))
        return {name: run.field(name).clone() for name in self.recorded}

    def step(self) -> Record:
        return {name: values[:, 0] for name, values in self.next_draws(1, 1).items()}

    def sites(self, kept: Record) -> Sites:
        return self.target.sites(kept["position"])


def blank_move(target: Target) -> Move:
    point = target.point.unpack(torch.zeros(target.point.size))
    return Move(point.position, point.gradient, point.log_density, point.log_density)
