"""`Batched`, with a long trace read from the disk where an earlier fit left one."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrometer.inference.engine.batched import Batched, Candidate, Program
from pyrometer.inference.engine.cached_kernel import edition
from pyrometer.inference.engine.compiler import IRModule, disk, listed
from pyrometer.inference.engine.compiler.loops.simplify import Premises
from pyrometer.inference.engine.graph import Graph
from pyrometer.inference.engine.probes import of_chain
from pyrometer.inference.engine.reuse.provenance import Provenance, read, written
from pyrometer.inference.engine.reuse.transcript import Opaque, Transcript
from pyrometer.inference.engine.seeding import foreign_state
from pyrometer.inference.engine.tracer import trace

_FEWEST_CALLS = 200  # a shorter function is traced in a few milliseconds


class _Kept(NamedTuple):
    """A rolled trace holds only if the constants that shaped it are as they were: those that torch `read` as plain
    numbers, and those that rolling looked at. `digest` is of what was found in them."""

    graph: Graph
    read: list[Any]
    premises: Premises
    digest: str


def _digest(values: list[Any], premises: Premises) -> str:
    return sha256(repr((values, premises.findings())).encode()).hexdigest()


class Reusable(Batched):
    """For a function that draws no random numbers. Any other is traced as usual.

    A reused trace is the very one that tracing would give, and it passes the same probes. If it fails them, the
    function is traced anew. After the first call, `calls` is how many torch calls one plain run makes.
    """

    def __init__(self, fn: Callable[..., Any], engine: str = "auto", strict: bool = False) -> None:
        super().__init__(fn, engine, strict)
        self.calls, self.is_reused = 0, False
        self._key = self._digest = ""
        self._recalled: Graph | None = None
        self._provenance: Provenance | None = None
        self._content = b""

    def _choose(self, flats: list[Tensor], chains: int) -> Program:
        try:
            if self.engine == "auto" and flats[0].is_cpu and not flats[0][:1, -1:].isnan().any():
                with suppress(Exception):  # a fault of the function's own is about to raise again
                    self._look_up(flats, chains - 1)
            program = super()._choose(flats, chains)
            self.is_reused = bool(self._recalled) and self.tier == "compiled"
            if self._recalled and not self.is_reused:
                self._recalled, self.reason = None, ""
                program = super()._choose(flats, chains)
            if self._content and self.tier == "compiled":
                disk.write(self._key, self._content)
            return program
        finally:
            self._recalled, self._provenance, self._key, self._content = None, None, "", b""
            self._plain.ready.clear()

    def _look_up(self, flats: list[Tensor], chain: int) -> None:
        """Run the function once, for its transcript and as the first probe."""
        inputs, foreign = [each.clone() for each in of_chain(flats, chain)], foreign_state()
        transcript, before = Transcript(), torch._C._autograd._get_sequence_nr()
        with self._plain.reseeding.undone():
            result = transcript.run(self._plain.flat, *inputs)
        nodes = torch._C._autograd._get_sequence_nr() - before  # which counts those of unseen calls, too
        self.calls = len(transcript.lines)
        if foreign_state() != foreign:
            return
        self._plain.ready[chain] = result
        if edition() and self.calls >= _FEWEST_CALLS and not transcript.is_opaque:
            self._digest = transcript.digest()
            self._key = f"{edition()} {torch.__version__} {self._digest} {nodes} {[each.ndim for each in flats]}"
            if content := disk.read(self._key):
                kept = read(content, transcript)
                if _digest([each.tolist() for each in kept.read], kept.premises) == kept.digest:
                    self._recalled = kept.graph

    def _trace(self, flats: list[Tensor], chains: int) -> tuple[Graph, list[Tensor], int]:
        if self._recalled:
            return self._recalled, flats, 0
        graph, inputs, chain = super()._trace(flats, chains)
        if self.supply or self._plain.seeded:
            self._provenance = None
            self._plain.ready.clear()
        return graph, inputs, chain

    def _record(self, inputs: list[Tensor], varying: list[bool]) -> Graph:
        if not self._key or self.supply or self._plain.seeded:
            return super()._record(inputs, varying)
        transcript = Transcript()
        provenance = Provenance(transcript)
        graph = trace(partial(transcript.run, self._plain.flat), inputs, varying, provenance)
        is_plain = not (transcript.is_opaque or graph.catches or provenance.runs_python)
        self._provenance = provenance if is_plain and transcript.digest() == self._digest else None
        return graph

    def _listed(self, graph: Graph, chains: int) -> IRModule:
        return listed(graph, chains, self.few, partial(self._prepare, graph))

    def _prepare(self, graph: Graph, rolled: Graph) -> None:
        """The file, which is written once the compiled code has passed its probes."""
        if provenance := self._provenance:
            with suppress(Opaque):
                premises, found = Premises.of(graph), [provenance.as_it_was(*each) for each in provenance.read]
                kept = _Kept(rolled, found, premises, _digest(provenance.values, premises))
                self._content = written(kept, provenance)

    def _unrolled(self, candidate: Candidate, inputs: list[Tensor]) -> Graph:
        if candidate.graph.is_rolled:
            candidate.graph = super()._record(candidate.traced_at, [each.ndim == 2 for each in inputs])
        return candidate.graph
