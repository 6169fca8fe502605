"""Choose the fastest tier that gives the function's own answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from pyrometer.collector import uncollected
from pyrometer.inference.engine.compiler import Compiled, IRModule, listed
from pyrometer.inference.engine.graph import Graph, Untraceable
from pyrometer.inference.engine.noise import Supply, surveyed
from pyrometer.inference.engine.packed import Layout, Packed, Staged
from pyrometer.inference.engine.plain import Plain, is_fault
from pyrometer.inference.engine.probes import Probes, of_chain
from pyrometer.inference.engine.replay import Replayed
from pyrometer.inference.engine.seeding import foreign_state
from pyrometer.inference.engine.traced import Traced
from pyrometer.inference.engine.tracer import Random, trace

Program = Callable[[Sequence[Tensor], int], Tensor]
_PROBES = 3  # chains on which a tier is compared with the function
_WATCHED_CALLS = 100  # how long to wait for a finite value of an element that the probes gave none of
_UNFAITHFUL = "its trace gave other values than the model itself"


@dataclass
class Candidate:
    """A trace, while it is being checked."""

    graph: Graph
    compiled: Compiled | None
    traced_at: list[Tensor]
    unseen: Tensor | None = None  # the result's elements that have not been compared at any other point
    patience: int = _WATCHED_CALLS

    def is_new(self, inputs: Sequence[Tensor], chain: int) -> bool:
        return not all(map(torch.equal, of_chain(inputs, chain), self.traced_at))


class Batched:
    """`fn`, written for one chain, run on many.

    `fn` takes and returns tensors, or dicts or NamedTuples of tensors, with floats in float64. It may take
    gradients and draw random numbers. Call it with tensors shaped (chains, ...) or with `Packed`s; it returns a
    `Packed`. The first call traces, compiles and checks, so its chains should differ from one another, and later
    calls must keep its shapes. `chains=` is needed only when every argument is shared.

    `engine` is the fastest tier to try: "auto", "traced" or "plain". After the first call `tier` is the one in
    use, `reason` says why not a faster one, and `work` is roughly the arithmetic in one chain's call. `few` says
    that more chains would be of little use, so that heavy work is better shared among threads in narrower groups.

    A chain faults where `fn` raises for its values: at an index out of range, say, or a failed factorisation. On
    every tier its whole result is then NaN. With `strict`, `fn`'s own exception is raised instead. So it is, in any
    case, for an `InputError`, and if every chain of the first call faults. A chain whose first argument starts with
    NaN is idle: it never raises, and its result means nothing.
    """

    checked = True

    def __init__(self, fn: Callable[..., Any], engine: str = "auto", strict: bool = False, few: bool = False) -> None:
        self.fn, self.engine, self.strict, self.few = fn, engine, strict, few
        self.tier, self.reason, self.work, self.lanes = "plain", "", 0, 0
        self._plain = Plain(fn)
        self._program: Program | None = None
        self._watched: Candidate | None = None
        self.supply: Supply | None = None

    def __call__(self, *args: Tensor | Packed, chains: int = 0) -> Packed:
        if isinstance(args[0], Staged):
            return args[0].script.call(self, args)
        flats, chains = self._flats(args, chains)
        if self._program is None:
            with uncollected():  # tracing keeps all that it makes, and passes over that cost a third of its time
                self._program = self._choose(flats, chains)
        inputs = self._with_noise(flats, chains)
        flat = self._program(inputs, chains)
        if self._watched and (program := self._checked_again(self._watched, inputs, flat)):
            self._program = program
            flat = program(inputs if self.supply else flats, chains)
        return Packed(self._plain.gives, flat)

    def native(self, args: Sequence[Staged], chains: int) -> tuple[Program | None, Layout | None, Sequence[int]]:
        """For a `Script`: its program if that needs no more checking, its result's fields, and its noise's counts."""
        if self._program is None and not self.checked:  # then any values will do to trace it
            shapes = [(arg.layout.size, chains) if arg.varying else (arg.layout.size,) for arg in args]
            flats = [torch.linspace(1, 2, prod(shape), dtype=torch.float64).reshape(shape) for shape in shapes]
            self(*(Packed(arg.layout, flat) for arg, flat in zip(args, flats, strict=True)))
        if self._program is None or self._watched:
            return None, None, ()
        return self._program, self._plain.gives, self.supply.counts if self.supply else ()

    def plain(self, *args: Tensor | Packed, chains: int = 0) -> Packed:
        """`fn` itself on each chain that is not idle, whatever the tier. Its exceptions come through."""
        flat = self._plain(*self._flats(args, chains), strict=True)
        return Packed(self._plain.gives, flat)

    @property
    def is_native(self) -> bool:
        """Whether it is all machine code."""
        return isinstance(self._program, Compiled) and not self._program.ir_module.left_to_torch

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

    def _flats(self, args: Sequence[Tensor | Packed], chains: int) -> tuple[list[Tensor], int]:
        flats = [(arg if type(arg) is Packed else Packed.of(arg)).flat for arg in args]
        for flat in flats:
            if not chains and flat.ndim == 2:
                chains = flat.shape[1]
        if self._program is None:
            self._plain.takes = [arg.layout if isinstance(arg, Packed) else Layout.of(arg, leading=1) for arg in args]
        return flats, chains

    def _choose(self, flats: list[Tensor], chains: int) -> Program:
        if self.engine in ("plain", "pyro"):
            return self._use_plain(f'engine="{self.engine}" was asked for')
        try:
            graph, inputs, chain = self._trace(flats, chains)
            untouched = foreign_state() if self.checked else None
            compiled = self._compile(graph, flats[0].device, chains)
            if compiled and not self.checked:
                return self._use(compiled)
            alone = foreign_state() == untouched  # or else another thread is drawing too
            candidate = Candidate(graph, compiled, [each.clone() for each in of_chain(inputs, chain)])
            program = self._fastest(candidate, inputs, range(chains)[::-1])
            if alone and foreign_state() != untouched:
                raise Untraceable("it draws random numbers by NumPy or Python, which a trace would freeze")
            return program
        except Exception as error:  # if the fault is fn's own, it is about to raise again, as it is
            return self._use_plain(_why(error))

    def _trace(self, flats: list[Tensor], chains: int) -> tuple[Graph, list[Tensor], int]:
        """The graph, the inputs with their noise, and the chain that was traced: the first that did not raise."""
        for chain in range(min(chains, _PROBES) - 1):
            try:
                return *self._trace_at(flats, chains, chain), chain
            except Exception as error:
                if not is_fault(error):
                    raise
        return *self._trace_at(flats, chains, chains - 1), chains - 1

    def _trace_at(self, flats: list[Tensor], chains: int, chain: int) -> tuple[Graph, list[Tensor]]:
        def traced(inputs: list[Tensor]) -> tuple[Graph, list[Tensor]]:
            with self._plain.reseeding.undone():
                return self._record(of_chain(inputs, chain), [each.ndim == 2 for each in inputs]), inputs

        try:
            return traced(flats)
        except Random:
            counts, self._plain.seeded = surveyed(partial(self._plain.flat, *of_chain(flats, chain)))
            self.supply = Supply(counts) if any(counts) else None
            return traced(self._with_noise(flats, chains))

    def _record(self, inputs: list[Tensor], varying: list[bool]) -> Graph:
        return trace(self._plain.flat, inputs, varying)

    def _unrolled(self, candidate: Candidate, inputs: list[Tensor]) -> Graph:
        """Its graph, as the traced tier can run it."""
        return candidate.graph

    def _listed(self, graph: Graph, chains: int) -> IRModule:
        return listed(graph, chains, self.few)

    def _fastest(self, candidate: Candidate, inputs: list[Tensor], order: Sequence[int]) -> Program:
        """The fastest tier that matches `fn` on the first few chains in `order` at which it does not raise."""
        graph, compiled = candidate.graph, candidate.compiled
        probes = self._probes(graph, inputs, order)
        got = probes.run(compiled) if compiled else None
        if got is None or not probes.roughly(got):
            graph = self._unrolled(candidate, inputs)
            traced = Traced(graph)
            attempt, got = got, probes.run(traced)
            if not probes.roughly(got):
                raise Untraceable(_UNFAITHFUL)
            if attempt is not None:
                # The trace is right, so the gap may be the model's own float32 rounding, or huge terms that cancel.
                exact = replace(probes, wanted=probes.run(Traced(graph, double=True)), dtype=torch.float64)
                dithered = Traced(graph, double=True, dithered=True)
                if not exact.roughly(attempt) and not exact.but_for_cancellation(attempt, dithered):
                    compiled, self.reason = None, "its compiled code gave other values than its trace"
        # One chain at a time, the trace runs the function's own kernels, and so rounds as it does.
        if not probes.closely(got) and not probes.closely(
            probes.run(Traced(self._unrolled(candidate, inputs)).in_turn)
        ):
            raise Untraceable(_UNFAITHFUL)
        # Float32's tolerance is wide enough to hide a draw from a generator that the tracer cannot see.
        if probes.dtype == torch.float32 and not inputs[0].is_cuda and not probes.to_rounding(got):
            again = self._plain.one(probes.inputs, 0)
            if not torch.allclose(again, probes.wanted[:, 0], 1e-6, 1e-6, equal_nan=True):
                raise Untraceable(_UNFAITHFUL)
        self._watch(candidate, probes, got)
        if compiled:
            program, may_fault = self._use(compiled), graph.guarded or bool(compiled.ir_module.left_to_torch)
        else:
            self.tier, self.work = "traced", sum(output.numel for call in graph.calls for output in call.outputs)
            program, may_fault = Replayed(traced) if inputs[0].is_cuda else traced, True
        rescue = self.strict or (graph.catches and may_fault)
        return partial(self._plain.rescued, program, strict=self.strict) if rescue else program

    def _probes(self, graph: Graph, inputs: list[Tensor], order: Sequence[int]) -> Probes:
        results = self._plain.first_results(inputs, order, _PROBES)
        chains = list(results)
        picked = [torch.stack([each[:, c] for c in chains], 1) if each.ndim == 2 else each for each in inputs]
        return Probes(picked, torch.stack(list(results.values()), 1), self._plain.gives, graph.dtype, graph.catches)

    def _watch(self, candidate: Candidate, probes: Probes, got: Tensor) -> None:
        """Keep the candidate if part of its result is still unchecked, as when every probe overflowed."""
        unseen = got.new_ones(len(got), dtype=torch.bool) if candidate.unseen is None else candidate.unseen
        for chain, compared in enumerate(probes.compared(got).t()):
            if candidate.is_new(probes.inputs, chain):
                unseen = unseen & ~compared
        candidate.unseen = unseen
        self._watched = candidate if self.checked and unseen.any() else None

    def _checked_again(self, candidate: Candidate, inputs: list[Tensor], flat: Tensor) -> Program | None:
        """A slower program, if `flat` has values of unchecked elements and they are wrong."""
        assert candidate.unseen is not None
        telling = (flat.isfinite() & candidate.unseen[:, None]).any(0).tolist()
        order = [chain for chain, tells in enumerate(telling) if tells and candidate.is_new(inputs, chain)]
        candidate.patience -= _WATCHED_CALLS // 4 if order else 1
        tier, program = self.tier, None
        if order:
            try:
                program = self._fastest(candidate, inputs, order[:_PROBES])
            except Untraceable as error:
                program = self._use_plain(str(error))
            except Exception as error:
                if not is_fault(error):
                    raise
        if candidate.patience <= 0:
            self._watched = None
        return None if self.tier == tier else program

    def _compile(self, graph: Graph, device: torch.device, chains: int) -> Compiled | None:
        if self.engine == "traced" or device.type != "cpu":
            self.reason = 'engine="traced" was asked for' if device.type == "cpu" else "it runs on a GPU"
            return None
        try:
            return Compiled(self._listed(graph, chains))
        except (RuntimeError, OSError) as error:
            self.reason = f"compiling it failed ({error})"
            return None

    def _use(self, compiled: Compiled) -> Program:
        self.tier, self.work, self.lanes = "compiled", compiled.work, compiled.lanes
        if self.supply:
            self.supply.native = True
        return compiled

    def _use_plain(self, reason: str) -> Program:
        self.tier, self.reason, self.supply, self._watched, self._plain.seeded = "plain", reason, None, None, set()
        return partial(self._plain, strict=self.strict)


def _why(error: Exception) -> str:
    return str(error) if isinstance(error, Untraceable) else f"tracing it failed ({type(error).__name__}: {error})"
