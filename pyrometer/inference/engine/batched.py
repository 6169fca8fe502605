"""Choose the fastest tier that gives the function's own answers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrometer.inference.engine.bundle import Bundle, Layout
from pyrometer.inference.engine.collector import uncollected
from pyrometer.inference.engine.compiler import Compiled, listed
from pyrometer.inference.engine.graph import Graph, Untraceable
from pyrometer.inference.engine.noise import Noise, Supply
from pyrometer.inference.engine.replay import Replayed
from pyrometer.inference.engine.traced import Traced
from pyrometer.inference.engine.tracer import Random, trace

Program = Callable[[Sequence[Tensor], int], Tensor]
_PROBES = 3  # chains on which a tier is compared with the function
_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-7}  # relative to a field's largest element


class Taped(NamedTuple):
    """One call. The function's noise, if it takes any, came from `supply`."""

    program: Program
    inputs: list[Tensor]
    output: Tensor
    supply: Supply | None


_tapes: list[list[Taped]] = []


@contextmanager
def taping() -> Iterator[list[Taped]]:
    """A list that gains each call made inside."""
    _tapes.append([])
    try:
        yield _tapes[-1]
    finally:
        _tapes.pop()


class Batched:
    """`fn`, written for one chain, run on many.

    `fn` takes and returns tensors, or dicts or NamedTuples of tensors, with floats in float64. It may take
    gradients and draw random numbers. Call it with tensors shaped (chains, ...) or with `Bundle`s; it returns a
    `Bundle`. The first call traces, compiles and checks, so its chains should differ from one another, and later
    calls must keep its shapes. `chains=` is needed only when every argument is shared.

    `engine` is the fastest tier to try: "auto", "traced" or "plain". After the first call `tier` is the one in
    use, `reason` says why not a faster one, and `work` is roughly the arithmetic in one chain's call.
    """

    checked = True

    def __init__(self, fn: Callable[..., Any], engine: str = "auto") -> None:
        self.fn, self.engine = fn, engine
        self.tier, self.reason, self.work = "plain", "", 0
        self._program: Program | None = None
        self.supply: Supply | None = None

    def __call__(self, *args: Tensor | Bundle, chains: int = 0) -> Bundle:
        flats = [(arg if type(arg) is Bundle else Bundle.of(arg)).flat for arg in args]
        for flat in flats:
            if not chains and flat.ndim == 2:
                chains = flat.shape[1]
        if self._program is None:
            self._takes = [arg.layout if isinstance(arg, Bundle) else Layout.of(arg, leading=1) for arg in args]
            with uncollected():  # tracing keeps all that it makes, and passes over that cost a third of its time
                self._program = self._choose(flats, chains)
        flat = self._program(self._with_noise(flats, chains), chains)
        if _tapes:
            _tapes[-1].append(Taped(self._program, flats, flat, self.supply))
        return Bundle(self._gives, flat)

    @property
    def is_pure(self) -> bool:
        """Whether its trace has shown that the same arguments always give the same result."""
        return self.tier != "plain" and self.supply is None

    def forget_noise(self, mirrored: bool = False) -> None:
        """Drop the random numbers drawn ahead, so that the next call follows torch's generator as it is now.

        With `mirrored`, the chains of later calls come in antithetic pairs, and their number must be even.
        """
        if self.supply:
            self.supply.blocks, self.supply.mirrored = {}, mirrored

    def _with_noise(self, flats: list[Tensor], chains: int) -> list[Tensor]:
        return [*flats, *self.supply.take(chains, flats[0].device)] if self.supply else flats

    def _flat(self, *flats: Tensor) -> Tensor:
        """`fn` on one chain's flat inputs, which end with its noise if it has been given any."""
        args = [layout.unpack(flat) for layout, flat in zip(self._takes, flats, strict=False)]
        if len(flats) > len(args):
            with Noise(flats[len(args) :]):
                result = self.fn(*args)
        else:
            result = self.fn(*args)
        self._gives = Layout.of(result)
        return self._gives.pack(result).detach()

    def _plain(self, flats: Sequence[Tensor], chains: int) -> Tensor:
        """A chain whose first argument starts with NaN is idle, and gets NaNs for no work."""
        idle = flats[0][0].isnan().tolist() if flats[0].ndim == 2 and len(flats[0]) else [False] * chains
        if all(idle) and self._program:  # on the first call, they must run for the result's shape to be known
            return flats[0].new_full((self._gives.size, chains), torch.nan)
        results = {c: self._flat(*_of_chain(flats, c)) for c in range(chains) if not idle[c] or all(idle)}
        blank = torch.full_like(next(iter(results.values())), torch.nan)
        return torch.stack([results.get(chain, blank) for chain in range(chains)], 1)

    def _choose(self, flats: list[Tensor], chains: int) -> Program:
        if self.engine in ("plain", "pyro"):
            self.reason = f'engine="{self.engine}" was asked for'
            return self._plain
        try:
            try:
                graph = self._trace(flats)
            except Random:
                with Noise() as counter:
                    self._flat(*_of_chain(flats, 0))
                self.supply = Supply(counter.counts) if any(counter.counts) else None
                flats = self._with_noise(flats, chains)
                graph = self._trace(flats)
            return self._fastest(graph, flats, chains)
        except Untraceable as error:
            self.reason = str(error)
        except Exception as error:  # if the fault is fn's own, it is about to raise again, as it is
            self.reason = f"tracing it failed ({type(error).__name__}: {error})"
        self.supply = None
        return self._plain

    def _trace(self, flats: list[Tensor]) -> Graph:
        return trace(self._flat, _of_chain(flats, 0), [flat.ndim == 2 for flat in flats])

    def _fastest(self, graph: Graph, flats: list[Tensor], chains: int) -> Program:
        compiled = self._compile(graph, flats[0].device, chains)
        if compiled and not self.checked:
            return self._use(compiled)
        probes = min(chains, _PROBES)
        last = [flat[:, chains - probes :].contiguous() if flat.ndim == 2 else flat for flat in flats]
        wanted = self._plain(last, probes)
        dtypes = {output.buffer.dtype for call in graph.calls for output in call.outputs}
        tolerance = _TOLERANCE[torch.float32 if torch.float32 in dtypes else torch.float64]
        self.work = sum(output.numel for call in graph.calls for output in call.outputs)
        if compiled and self._agree(compiled(last, probes), wanted, tolerance):
            return self._use(compiled)
        traced = Traced(graph)
        if not self._agree(traced(last, probes), wanted, tolerance):
            raise Untraceable("its trace gave other values than the model itself")
        if compiled:
            # The trace is right, so the gap may be the model's own float32 rounding.
            exact = Traced(graph, double=True)(last, probes)
            if self._agree(compiled(last, probes), exact, _TOLERANCE[torch.float64]):
                return self._use(compiled)
            self.reason = "its compiled code gave other values than its trace"
        self.tier = "traced"
        return Replayed(traced) if flats[0].is_cuda else traced

    def _compile(self, graph: Graph, device: torch.device, chains: int) -> Compiled | None:
        if self.engine == "traced" or device.type != "cpu":
            self.reason = 'engine="traced" was asked for' if device.type == "cpu" else "it runs on a GPU"
            return None
        try:
            return Compiled(listed(graph, chains))
        except (RuntimeError, OSError) as error:
            self.reason = f"compiling it failed ({error})"
            return None

    def _use(self, compiled: Compiled) -> Program:
        self.tier, self.work = "compiled", compiled.work
        return compiled

    def _agree(self, got: Tensor, wanted: Tensor, tolerance: float) -> bool:
        """Whether each field is close, on the chains where `wanted` has not overflowed or failed."""
        for span, _, _ in self._gives.fields.values():
            if span.stop > span.start:
                size = wanted[span].abs().amax(0)
                close = (got[span] - wanted[span]).abs().amax(0) <= tolerance * (1 + size)
                if not (close | ~size.isfinite()).all():
                    return False
        return True


def _of_chain(flats: Sequence[Tensor], chain: int) -> list[Tensor]:
    return [flat[:, chain].contiguous() if flat.ndim == 2 else flat for flat in flats]
