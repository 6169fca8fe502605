"""Each stretch of steps as one call, whose distinct steps are blocks.

What a step makes for later ones lies in the stretch's pool. A place there is used again once its value is spent, so
the pool holds only what the backward pass or the model's results need of each step.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from pyrometer.inference.engine.compiler.loops.simplify import simplified
from pyrometer.inference.engine.compiler.loops.stretches import stretches
from pyrometer.inference.engine.compiler.loops.wiring import Wiring, takes_number
from pyrometer.inference.engine.graph import ACCUMULATE, REPEAT, WRITE, Buffer, Call, Graph, View

POOL = -1
_FEWEST_CALLS = 150


class Window(NamedTuple):
    """A block's `buffer` starts, at each of its steps, at an offset into one of the call's sources or its `POOL`."""

    buffer: Buffer
    sources: np.ndarray
    offsets: np.ndarray


class Block(NamedTuple):
    """What some steps of a stretch do: `calls`; then copy `results` into windows; then `updates`, in place."""

    steps: np.ndarray
    calls: list[Call]
    updates: list[Call]
    windows: list[Window]
    results: list[tuple[View, Buffer]]


class Stretch(NamedTuple):
    """A `REPEAT` call's last argument. Before it come its sources, and what is first copied to `starts` in its pool."""

    blocks: list[Block]
    starts: list[int]
    dtypes: int  # the call has an output for each, and all are the one pool


def rolled(graph: Graph, barred: Collection[Hashable] = ()) -> Graph:
    """`graph` with its repeated stretches as `REPEAT` calls, unless it is short."""
    if graph.is_rolled or len(graph.calls) < _FEWEST_CALLS:
        return graph
    simple = simplified(graph)
    wiring = Wiring(simple, barred)
    places, done = _Places(wiring), 0
    calls: list[Call] = []
    for cuts in stretches(wiring):
        calls += places.redirected(simple.calls[done : cuts[0]])
        repeat = _Roller(wiring, places, cuts).call()
        calls += [repeat] if repeat else []
        done = cuts[-1] if repeat else cuts[0]
    calls += places.redirected(simple.calls[done:])
    return replace(simple, calls=calls, output=places.found(simple.output), is_rolled=True)


class _Places:
    """Where each buffer now lies: at an offset in a holder, which is itself or a pool."""

    def __init__(self, wiring: Wiring) -> None:
        self.numbers, self.holders = wiring.numbers, list(wiring.buffers)
        self.holder, self.offset = np.arange(len(self.holders)), np.zeros(len(self.holders), int)
        self.pooled: dict[Buffer, tuple[Buffer, int]] = {}

    def found(self, view: View) -> View:
        place = self.pooled.get(view[0])
        return View(place[0], view[1], view[2], view[3] + place[1]) if place else view

    def redirected(self, calls: list[Call]) -> list[Call]:
        result = []
        for call in calls:
            args = call.mapped(self.found)
            if call.op in (WRITE, ACCUMULATE) and args[0] != call.args[0]:  # these copy the whole of their buffer
                own = View.dense(replace(call.args[0].buffer), [call.args[0].buffer.size])
                result.append(Call(torch.ops.aten.clone.default, [self.found(call.args[0].buffer.whole), None], [own]))
                args[0] = call.args[0]._replace(buffer=own.buffer)
            result.append(Call(call.op, args, call.outputs, call.checked))
        return result


class _Roller:
    def __init__(self, wiring: Wiring, places: _Places, cuts: np.ndarray) -> None:
        self.wiring, self.places, self.cuts = wiring, places, cuts
        self.sources: dict[Buffer, int] = {}
        self.copies: dict[int, View] = {}  # by where each starts in the pool
        self.pools: dict[torch.dtype, int] = {}  # the pool's number as a holder of each dtype
        self.size = 0
        self.is_target = np.zeros(len(wiring.buffers), bool)
        self.is_target[wiring.reads[wiring.targets]] = True

    def call(self) -> Call | None:
        """None if the steps, though made of the same calls, are wired in too many ways."""
        groups, lengths = self._groups(), np.diff(self.cuts)
        if 2 * sum(lengths[steps[0]] for steps in groups) > lengths.sum():
            return None
        kept = [self._kept(steps) for steps in groups]
        self._allocate(np.sort(np.concatenate([each.ravel() for each in kept])))
        stretch = Stretch(list(map(self._block, groups, kept)), list(self.copies), len(self.pools))
        pools = [self.places.holders[number] for number in self.pools.values()]
        for pool in pools:
            pool.size = self.size
        args = [[each.whole for each in self.sources], list(self.copies.values()), stretch]
        return Call(REPEAT, args, [pool.whole for pool in pools])

    def _groups(self) -> list[np.ndarray]:
        """The steps that have the same calls, wired to each other in the same way."""
        wiring, cuts = self.wiring, self.cuts
        operands = slice(wiring.first[cuts[0]], wiring.first[cuts[-1]])
        reads, readers = wiring.reads[operands], wiring.readers[operands]
        starts = cuts[np.searchsorted(cuts, readers, "right") - 1]
        is_own = (wiring.maker[reads] >= starts) & ~wiring.targets[operands]
        wires = np.where(is_own, [reads - wiring.made[starts], wiring.offsets[operands]], -1).T.copy()
        groups: dict[Hashable, list[int]] = defaultdict(list)
        spans = zip(pairwise(cuts.tolist()), pairwise((wiring.first[cuts] - operands.start).tolist()), strict=True)
        for step, ((start, stop), (low, high)) in enumerate(spans):
            groups[wiring.kinds[start:stop].tobytes(), wires[low:high].tobytes()].append(step)
        return [np.array(steps) for steps in groups.values()]

    def _kept(self, steps: np.ndarray) -> np.ndarray:
        """For each of these steps, the buffers that it leaves in the pool: those that any of them must."""
        wiring, starts, stops = self.wiring, self.cuts[steps], self.cuts[steps + 1]
        made = wiring.made[starts, None] + np.arange(wiring.made[stops[0]] - wiring.made[starts[0]])
        needed = (wiring.last[made] >= stops[:, None]) | self.is_target[made] | wiring.updates[wiring.maker[made]]
        return made[:, needed.any(0)]

    def _allocate(self, kept: np.ndarray) -> None:
        """Give each its place. One is free again only after the step that last reads it, as a block reorders calls."""
        wiring, places = self.wiring, self.places
        born, spent = (np.searchsorted(self.cuts, each[kept], "right") - 1 for each in (wiring.maker, wiring.last))
        makers = wiring.maker[kept]
        targets = np.where(wiring.updates[makers], wiring.reads[wiring.first[makers]], -1)
        updated = set(targets.tolist())
        free: dict[int, list[int]] = defaultdict(list)
        freed: dict[int, list[tuple[int, int]]] = defaultdict(list)
        offsets: dict[int, int] = {}
        holders, now = [], 0
        for number, step, end, target in zip(*(each.tolist() for each in (kept, born, spent, targets)), strict=True):
            while now < step:
                for size, offset in freed.pop(now, ()):
                    free[size].append(offset)
                now += 1
            buffer = wiring.buffers[number]
            if target in offsets:
                offset = offsets[target]
            elif target < 0 and free[buffer.size]:
                offset = free[buffer.size].pop()
            else:
                offset, self.size = self.size, self.size + buffer.size
                if target >= 0:
                    self.copies[offset] = places.found(wiring.buffers[target].whole)
            if number not in updated:
                freed[max(step, end)].append((buffer.size, offset))
            if buffer.dtype not in self.pools:
                self.pools[buffer.dtype] = len(places.holders)
                places.holders.append(Buffer(0, buffer.dtype))
            offsets[number] = offset
            holders.append(self.pools[buffer.dtype])
            if end == len(self.cuts) - 1:
                places.pooled[buffer] = places.holders[holders[-1]], offset
        places.holder[kept], places.offset[kept] = holders, list(offsets.values())

    def _block(self, steps: np.ndarray, kept: np.ndarray) -> Block:
        wiring, starts = self.wiring, self.cuts[steps]
        block = Block(steps, [], [], [], [])
        own: dict[Buffer, Buffer] = {}
        opened: dict[Hashable, Buffer] = {}

        def window(like: View, buffers: np.ndarray, offsets: np.ndarray | int) -> View:
            holders, offsets = self.places.holder[buffers], self.places.offset[buffers] + offsets
            if like.buffer.data is not None and not np.ptp(holders) and not np.ptp(offsets):
                return like
            key = (holders.tobytes(), offsets.tobytes(), like.extent)
            if key not in opened:
                opened[key] = Buffer(like.extent, like.buffer.dtype, varying=like.buffer.data is None)
                block.windows.append(Window(opened[key], self._sources(holders), offsets))
            return View(opened[key], like.shape, like.strides)

        for position in range(self.cuts[steps[0] + 1] - starts[0]):
            numbers = starts + position
            call, is_update = wiring.calls[numbers[0]], wiring.updates[numbers[0]]
            views = []
            for index, view in enumerate(call.views()):
                operands = wiring.first[numbers] + index
                if is_update and not index:
                    views.append(self._target(block, call, wiring.made[numbers], wiring.offsets[operands]))
                elif view.buffer in own:
                    views.append(view._replace(buffer=own[view.buffer]))
                elif call.op in (WRITE, ACCUMULATE) and not index:  # which copies the whole buffer
                    views.append(view._replace(buffer=window(view.buffer.whole, wiring.reads[operands], 0).buffer))
                else:
                    views.append(window(view, wiring.reads[operands], wiring.offsets[operands]))
            args = call.given(views)
            if takes_number(call):
                args[1] = self._number(block, [wiring.calls[number].args[1] for number in numbers.tolist()])
            if is_update:
                block.updates.append(Call(call.op, args, call.outputs))
                continue
            own.update((out.buffer, replace(out.buffer, varying=True)) for out in call.outputs)
            outputs = [out._replace(buffer=own[out.buffer]) for out in call.outputs]
            block.calls.append(Call(call.op, args, outputs, call.checked))
        layouts = {out.buffer: out for call in block.calls for out in call.outputs}
        for column in kept.T:
            if (buffer := own.get(wiring.buffers[column[0]])) is not None:
                block.results.append((layouts[buffer], self._in_pool(block, replace(buffer), column, 0)))
        return block

    def _in_pool(self, block: Block, buffer: Buffer, numbers: np.ndarray, offsets: np.ndarray | int) -> Buffer:
        block.windows.append(Window(buffer, np.full(len(numbers), POOL), self.places.offset[numbers] + offsets))
        return buffer

    def _target(self, block: Block, update: Call, results: np.ndarray, offsets: np.ndarray) -> View:
        part = update.args[0]
        buffer = self._in_pool(block, Buffer(part.extent, part.buffer.dtype), results, offsets)
        return View(buffer, part.shape, part.strides)

    def _sources(self, holders: np.ndarray) -> np.ndarray:
        distinct, which = np.unique(holders, return_inverse=True)
        pools, known = self.pools.values(), self.places.holders
        numbers = [POOL if n in pools else self.sources.setdefault(known[n], len(self.sources)) for n in distinct]
        return np.array(numbers)[which]

    def _number(self, block: Block, numbers: list[float]) -> Any:
        """A plain number; or, if it changes, a window on all of its values."""
        values = np.array(numbers, float)
        if not np.ptp(values.view(np.int64)):
            return numbers[0]
        source = self.sources.setdefault(
            Buffer(len(values), varying=False, data=torch.tensor(values)), len(self.sources)
        )
        block.windows.append(Window(Buffer(1, varying=False), np.full(len(values), source), np.arange(len(values))))
        return View(block.windows[-1].buffer, (), ())
