"""The contract between the runner and a method."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import takewhile
from traceback import walk_tb
from typing import Literal, Protocol
from weakref import WeakKeyDictionary

import pyro
import torch
from pyro.poutine import runtime
from torch import Tensor
from tqdm.auto import tqdm

from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.diagnostics.labels import Symmetry, relabelled
from pyrometer.errors import InputError, Unsupported
from pyrometer.inference.posterior import Posterior, Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.state.turns import give_way, turn
from pyrometer.inference.target.symmetry import find_symmetries

Engine = Literal["auto", "traced", "plain", "pyro"]
BAR_DELAY = 0.3  # seconds; work that is over sooner shows no bar
_ARVIZ = {"arviz", "arviz_base", "arviz_stats", "xarray"}
_LIBRARIES = {"torch", "pyro", "zuko", "numpy", "scipy", "pandas", "llvmlite", *_ARVIZ, *sys.stdlib_module_names}
_symmetries: WeakKeyDictionary[Problem, tuple[Symmetry, ...]] = WeakKeyDictionary()


class _Bar(tqdm):
    """A method reports its progress between steps, which is also where other threads can safely go first."""

    def update(self, n: float | None = 1) -> bool | None:
        give_way()
        return super().update(n)


@dataclass(frozen=True)
class Context:
    """The settings of one run. The runner has already seeded torch's generator with `seed`."""

    seed: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    engine: Engine = "auto"
    progress: bool | None = None  # None: on a terminal or in a notebook
    absorbing: bool = False  # whether 0 × ∞ is 0, in the density and in its gradient
    rotations: Mapping[str, Tensor] = field(default_factory=dict)  # for latents on a circle: see `Space.rotate`

    def for_checks(self) -> "Context":
        """For work that Pyro has no own way of doing, and which `engine="pyro"` therefore leaves to the engine."""
        return replace(self, engine="auto") if self.engine == "pyro" else self

    def absorb(self) -> None:
        """Start again with 0 × ∞ as 0, unless it is so already."""
        if not self.absorbing:
            raise Refit(replace(self, absorbing=True))

    def bar(self, label: str, total: int | None = None) -> tqdm:
        notebook = "ipykernel" in sys.modules  # whose output is no terminal, so that tqdm alone would hide the bar
        hidden = (False if notebook else None) if self.progress is None else not self.progress
        return _Bar(desc=label, total=total, disable=hidden, leave=False, delay=BAR_DELAY)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """A seeded generator, an empty parameter store and no handlers, with the user's put back afterwards."""
        with turn(), self._devices(), pyro.get_param_store().scope(), pyro.validation_enabled(False):
            reseed(self.seed, self.device)
            # Ctrl-C inside a handler can leave Pyro's two stacks in disorder.
            stacks = (runtime._PYRO_STACK, runtime._DIM_ALLOCATOR._stack)
            before = [list(stack) for stack in stacks]
            try:
                for stack in stacks:
                    stack.clear()
                yield
            finally:
                stacks[0][:], stacks[1][:] = before

    @contextmanager
    def _devices(self) -> Iterator[None]:
        """Generators are forked, its GPU is the current one, and the default device is the CPU."""
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus, device_type="cuda"), ExitStack() as stack:
            if gpus:
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # a trace follows one thread
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
            yield


class Refit(Exception):
    """A run has shown that the model needs another `context`. The runner starts again, and reports the `reason`."""

    def __init__(self, context: Context, reason: str = "") -> None:
        super().__init__(context, reason)
        self.context, self.reason = context, reason


@contextmanager
def explained(method: "Method | str") -> Iterator[None]:
    """What goes wrong inside becomes a refusal, with its cause attached, unless the user's own code raised it."""
    try:
        yield
    except (InputError, Refit, MemoryError, Warning):
        raise
    except Exception as error:
        frames = [frame for frame, _ in walk_tb(error.__traceback__)]
        if isinstance(method, str):  # these only pass on the model's own calls to torch
            frames = list(takewhile(lambda frame: frame.f_code.co_name != "__torch_function__", frames))
        packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
        if [each for each in packages if each not in _LIBRARIES][-1] != "pyrometer":
            raise
        name = method if isinstance(method, str) else method.name
        raise Unsupported(f"{name} failed on this model. {type(error).__name__}: {error}") from error


def reseed(seed: int, device: torch.device) -> None:
    """Seed the CPU's generator and `device`'s. `torch.manual_seed` would seed every other GPU's too."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@dataclass(frozen=True)
class Outcome:
    """What a method found. `tier` is how the engine ran the model, and `reason` why not a faster way."""

    posterior: Posterior
    diagnostics: Diagnostics
    tier: str = "direct"
    reason: str = ""
    params: Sites = field(default_factory=dict)  # the `pyro.param`s that it learned
    check_seconds: float = 0.0
    method: "Method | None" = None  # the one that ran, if this one chose among others

    def from_cpu(self, name: str, context: Context) -> "Outcome":
        """For work that was done on the CPU: it says so, if a GPU was asked for."""
        if context.device.type == "cpu":
            return self
        return replace(self, reason=" and ".join(filter(None, [f"{name} ran on the CPU", self.reason])))


class Method(Protocol):
    """A frozen, configured `@stored` dataclass that turns a problem into a posterior and checks it."""

    @property
    def name(self) -> str: ...

    def run(self, problem: Problem, context: Context) -> Outcome:
        """Raises `Unsupported`, naming methods that would serve, if it cannot serve the problem."""


def identified(problem: Problem, draws: Sites) -> Sites:
    """The quantities on which to check and compare fits of `problem`."""
    if problem.scenario:
        return problem.scenario.identified(draws)
    return relabelled(draws, symmetries(problem, draws))


def symmetries(problem: Problem, draws: Sites) -> tuple[Symmetry, ...]:
    """The ways in which a user's own model can switch labels, judged where its first `draws` lie."""
    if problem.scenario:
        return ()
    key = problem.origin or problem
    if key not in _symmetries:
        with Context(device=problem.device).isolated():
            _symmetries[key] = find_symmetries(problem, draws)
    return _symmetries[key]
