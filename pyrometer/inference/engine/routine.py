"""Many iterations of a step that is made of `Batched` calls, with no Python between them."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from pyrometer.inference.engine.compiler import jit, random
from pyrometer.inference.engine.control import State
from pyrometer.inference.engine.packed import Packed, Staged
from pyrometer.inference.engine.script import NotNative, Script
from pyrometer.threads import share

Step = Callable[[State, State], State]


class Routine:
    """Repeats `state = step(state, given)`, and records the first part of the state after each.

    `step` may only hand `Packed`s, or their heads, from one `Batched` to the next, under the flow in `control`. A
    state keeps its fields. If every call is compiled, the whole is written as one `Script`, and each group of `lanes`
    chains runs it on a thread, free of the GIL. Otherwise `step` runs as Python.

    A group then has random streams of its own, seeded from torch's generator. No result depends on the threads.
    """

    def __init__(self, step: Step, lanes: int) -> None:
        self.step, self.lanes = step, lanes
        self._native: _Native | None = None

    @property
    def is_native(self) -> bool:
        return self._native is not None

    def __call__(self, state: State, given: State, iterations: int) -> tuple[State, Tensor]:
        """The last state, and the record as (chain, iteration, size)."""
        if self._native is None and self.lanes:
            with suppress(NotNative):
                self._native = _Native(self.step, state, given, self.lanes)
        if self._native:
            return self._native(state, given, iterations)
        history = []
        for _ in range(iterations):
            state = self.step(state, given)
            history.append(state[0].flat.t())
        return state, torch.stack(history, 1)


class _Native:
    def __init__(self, step: Step, state: State, given: State, lanes: int) -> None:
        self.script, self.lanes = (script := Script(lanes)), lanes
        packs = (*state, *given, Packed.shared(torch.zeros(())))
        *own, count = (Staged(each.layout, script, f"%in{n}", each.flat.ndim == 2) for n, each in enumerate(packs))
        first, rest = own[: len(state)], tuple(own[len(state) :])
        last = script.repeated(count, lambda *now: step(now, rest), first, history="%history")
        for old, new in zip(first, last, strict=True):
            script.copy(old.pointer, new)
        text, self.table = script.finished(["%history", *(each.pointer for each in (*own, count))])
        self.engine = jit.load(text)
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (3 + len(packs)))
        self.main = signature(self.engine.get_function_address("main"))
        self.frames: list[Tensor] = []  # one for each thread

    def __call__(self, state: State, given: State, iterations: int) -> tuple[State, Tensor]:
        lanes, chains = self.lanes, state[0].flat.shape[1]
        groups = -(-chains // lanes)
        places = torch.arange(groups * lanes).reshape(groups, lanes) % chains  # the last group is filled with copies
        flats = [each.flat for each in (*state, *given)] + [torch.tensor([iterations], dtype=torch.float64)]
        flats = [flat[:, places].transpose(0, 1).contiguous() if flat.ndim == 2 else flat for flat in flats]
        history = flats[0].new_empty(groups, iterations, state[0].layout.size, lanes)
        seeds = random.seeds(groups, lanes).numpy()
        threads = min(groups, torch.get_num_threads())
        self.frames += [history.new_empty(self.script.size) for _ in range(threads - len(self.frames))]
        frames = self.frames

        def work(thread: int, left: Iterator[int]) -> None:
            frame = frames[thread].data_ptr()
            for group in left:
                ctypes.memmove(frame, seeds[group].ctypes.data, 8 * lanes)
                self.main(frame, self.table.ctypes.data, *_pointers(group, [history, *flats]))

        try:
            share(work, groups, threads)
        except BaseException:
            self.frames = []  # a thread may still be at work in one
            raise
        ends = (flat.transpose(0, 1).flatten(1)[:, :chains].contiguous() for flat in flats[: len(state)])
        last = tuple(Packed(old.layout, flat) for old, flat in zip(state, ends, strict=True))
        return last, history.permute(0, 3, 1, 2).flatten(0, 1)[:chains]


def _pointers(group: int, tensors: Sequence[Tensor]) -> list[int]:
    """A tensor of one dimension is shared, and the others are split by group."""
    return [each.data_ptr() + (8 * group * each.stride(0) if each.ndim > 1 else 0) for each in tensors]
