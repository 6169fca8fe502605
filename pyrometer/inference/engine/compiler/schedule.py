"""Which statements share a loop, and where the buffers that outlive a loop are kept."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from pyrometer.inference.engine.compiler.lowering import Kernel, Statement
from pyrometer.inference.engine.graph import Buffer, View

Step = Statement | Kernel
_LARGE = 4096  # elements; eight lanes of more would crowd the cache
_MOST_STATEMENTS = 160  # LLVM's time grows faster than a function's length


@dataclass
class Loop:
    """Statements of one shape that run together, or one kernel (whose shape is None)."""

    shape: tuple[int, ...] | None
    steps: list[Step] = field(default_factory=list)


def fuse(steps: Sequence[Step], outputs: set[Buffer]) -> list[Loop]:
    """Put each needed statement in the earliest loop of its shape that has what it reads."""
    steps = _needed(steps, outputs)
    loops: list[Loop] = []
    place: dict[Step, int] = {}
    writers: dict[Buffer, list[Step]] = defaultdict(list)
    unfilled: dict[tuple[int, ...] | None, list[int]] = defaultdict(list)
    written: dict[Buffer, int] = {}  # the last loop that writes to a buffer
    settled: dict[Buffer, int] = {}  # the last such loop before its present run of writes that commute
    for step in steps:
        shape = step.write.shape if isinstance(step, Statement) else None
        earliest = 0
        for view in (view for view in step.views() if view.buffer in written):
            [*others, writer] = writers[view.buffer][-2:]
            in_step = shape == () or (not others and _hands_over(writer, view))
            earliest = max(earliest, written[view.buffer] + (not in_step))
        for buffer in (view.buffer for view in step.writes if view.buffer in written):
            if not _commute(writers[buffer][-1], step):
                settled[buffer] = written[buffer]
            earliest = max(earliest, settled.get(buffer, -1) + (shape != ()))
        position = next((each for each in unfilled[shape] if each >= earliest), len(loops))
        if position == len(loops):
            loops.append(Loop(shape))
            unfilled[shape] += [position] if shape is not None else []
        loops[position].steps.append(step)
        if len(loops[position].steps) == _MOST_STATEMENTS:
            unfilled[shape].remove(position)
        place[step] = position
        for view in step.writes:
            writers[view.buffer].append(step)
            written[view.buffer] = max(position, written.get(view.buffer, 0))
    _sink(steps, place, loops, writers)
    for loop in loops:
        loop.steps = []
    for step in steps:
        loops[place[step]].steps.append(step)
    return [loop for loop in loops if loop.steps]


def _needed(steps: Sequence[Step], outputs: set[Buffer]) -> list[Step]:
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if any(view.buffer in wanted for view in step.writes):
            kept.append(step)
            wanted.update(view.buffer for view in step.views())
    return kept[::-1]


def _hands_over(writer: Step, view: View) -> bool:
    """Whether `view` reads, at each index, just what `writer` makes at that index."""
    return isinstance(writer, Statement) and writer.combine == "set" and writer.write == view


def _commute(first: Step, second: Step) -> bool:
    both = isinstance(first, Statement) and isinstance(second, Statement)
    return both and first.combine == second.combine != "set"  # type: ignore[union-attr]


def _sink(steps: list[Step], place: dict[Step, int], loops: list[Loop], writers: dict[Buffer, list[Step]]) -> None:
    """Move a statement down to the one later loop that reads it, so that its result need not be stored."""
    readers: dict[Buffer, list[tuple[Step, View]]] = defaultdict(list)
    for step in steps:
        for view in step.views():
            readers[view.buffer].append((step, view))
    for step in reversed(steps):
        if isinstance(step, Statement) and step.write.shape and len(writers[step.write.buffer]) == 1:
            uses = readers[step.write.buffer]
            places = {place[reader] for reader, _ in uses}
            stored = sum(1 for view in step.views() if writers[view.buffer] and any(view.strides))
            if len(places) == 1 and stored <= 1 and all(_hands_over(step, view) for _, view in uses):
                later = places.pop()
                place[step] = later if loops[later].shape == step.write.shape else place[step]


def uniform(loops: Sequence[Loop], inputs: Sequence[Buffer]) -> set[Buffer]:
    """The large buffers that are alike for all chains, such as a guide's factor. One lane of each is stored."""
    steps = [step for loop in loops for step in loop.steps]
    large = {view.buffer for step in steps for view in step.writes if view.buffer.size >= _LARGE}
    varying, known = {buffer for buffer in inputs if buffer.varying}, -1
    while large and known < len(varying):
        known = len(varying)
        for step in steps:
            reads = {buffer for view in step.views() for buffer in view.buffers()}
            if isinstance(step, Kernel) and step.every_lane:
                varying |= {*reads, *(view.buffer for view in step.writes)}
            elif reads & varying:
                varying |= {view.buffer for view in step.writes}
    return large - varying


def allocate(loops: Sequence[Loop], outside: set[Buffer]) -> tuple[dict[Buffer, int], int]:
    """An offset in the arena for each buffer that must be stored, and the arena's size, in vectors."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    written: dict[Buffer, View] = {}
    stored: set[Buffer] = set()
    for position, loop in enumerate(loops):
        for step in loop.steps:
            for view in step.writes:
                if view.buffer in first or not _hands_over(step, view) or view.numel < view.buffer.size:
                    stored.add(view.buffer)
                first.setdefault(view.buffer, position)
                written[view.buffer] = view
                last[view.buffer] = position
            for view in step.views():
                if view.buffer in first:
                    last[view.buffer] = position
                    if view != written[view.buffer]:
                        stored.add(view.buffer)
    born, dead = defaultdict(list), defaultdict(list)
    for buffer, position in first.items():
        if buffer not in outside and (buffer in stored or last[buffer] > position):
            born[position].append(buffer)
            dead[last[buffer]].append(buffer)
    offsets: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    size = 0
    for position in range(len(loops)):
        for buffer in born[position]:
            if not free[buffer.size]:
                free[buffer.size].append(size)
                size += buffer.size
            offsets[buffer] = free[buffer.size].pop()
        for buffer in dead[position]:
            free[buffer.size].append(offsets[buffer])
    return offsets, size
