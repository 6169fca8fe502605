"""A recorded computation. Tensors are strided views of flat buffers, so reshaping and slicing cost nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import torch


class Untraceable(Exception):
    """The function cannot be replayed from a record of one call. The message says why."""


@dataclass(eq=False)
class Buffer:
    """Flat storage: a constant if it has `data`, and the same for all chains unless `varying`."""

    size: int
    dtype: torch.dtype = torch.float64
    varying: bool = True
    data: torch.Tensor | None = None

    @property
    def whole(self) -> "View":
        return View(self, (self.size,), (1,))


class Lookup(NamedTuple):
    """An index into one dimension of a buffer, itself read from a buffer."""

    positions: "View"
    stride: int
    size: int


class View(NamedTuple):
    """Element i is `buffer[offset + strides · i + Σ lookup.stride × lookup.positions[i]]`."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    lookups: tuple[Lookup, ...] = ()

    @classmethod
    def dense(cls, buffer: Buffer, shape: Sequence[int]) -> "View":
        return cls(buffer, tuple(shape), tuple(prod(shape[dim + 1 :]) for dim in range(len(shape))))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def extent(self) -> int:
        """How much of its buffer it spans."""
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def buffers(self) -> Iterator[Buffer]:
        yield self.buffer
        for lookup in self.lookups:
            yield lookup.positions.buffer

    def pick(self, dims: Sequence[int | None]) -> "View":
        """The given dimensions in the given order. None makes a new one, and those left out stay at 0."""
        shape = tuple([1 if dim is None else self.shape[dim] for dim in dims])
        strides = tuple([0 if dim is None else self.strides[dim] for dim in dims])
        lookups = self.lookups and tuple(each._replace(positions=each.positions.pick(dims)) for each in self.lookups)
        return View(self.buffer, shape, strides, self.offset, lookups)

    def without(self, *dims: int) -> "View":
        return self.pick([dim for dim in range(self.ndim) if dim not in dims])

    def unsqueeze(self, dim: int) -> "View":
        dim %= self.ndim + 1
        return self.pick([*range(dim), None, *range(dim, self.ndim)])

    def transposed(self) -> "View":
        return self.pick([*range(self.ndim - 2), self.ndim - 1, self.ndim - 2])

    def expand(self, shape: Sequence[int]) -> "View":
        if shape == self.shape and 1 not in shape:
            return self
        padded = self.pick([*[None] * (len(shape) - self.ndim), *range(self.ndim)])
        return padded._replace(
            shape=tuple(shape),
            strides=tuple(0 if n == 1 else step for n, step in zip(padded.shape, padded.strides, strict=True)),
            lookups=tuple(each._replace(positions=each.positions.expand(shape)) for each in self.lookups),
        )

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = length, strides[dim] * step
        return View(self.buffer, tuple(shape), tuple(strides), self.offset + start * self.strides[dim])

    def flip(self, dim: int) -> "View":
        return self.narrow(dim, self.shape[dim] - 1, self.shape[dim], -1)

    def of(self, flat: torch.Tensor) -> torch.Tensor:
        """This view of `flat`, whose last dimension is the buffer. Leading dimensions are kept."""
        step = flat.stride(-1)
        strides = (*flat.stride()[:-1], *(step * stride for stride in self.strides))
        start = int(flat.storage_offset()) + step * self.offset
        return flat.as_strided((*flat.shape[:-1], *self.shape), strides, start)


WRITE = "write"  # args (target, value): a copy of the target's buffer, with the value written over the target
ACCUMULATE = "accumulate"  # the same, with the value added to the target
REPEAT = "steps"  # a loop: see `compiler.loops`


@dataclass(eq=False)
class Call:
    """One ATen operation, or one of the three above. `args` holds every argument in schema order, tensors as views."""

    op: Any
    args: list[Any]
    outputs: list[View]
    checked: bool = False  # a factorisation whose failure is a fault, so that its factors then do not matter

    @property
    def name(self) -> str:
        return self.op if type(self.op) is str else self.op.overloadpacket.__name__

    def views(self) -> list[View]:
        found = []
        for arg in self.args:
            if type(arg) is View:
                found.append(arg)
            elif type(arg) is list:
                found += [item for item in arg if type(item) is View]
        return found

    def given(self, values: Sequence[Any]) -> list[Any]:
        """The arguments, with these in place of the views."""
        supply = iter(values)
        return self.mapped(lambda _: next(supply))

    def mapped(self, convert: Any) -> list[Any]:
        """The arguments, with `convert` applied to each view."""

        def one(item: Any) -> Any:
            return convert(item) if isinstance(item, View) else item

        return [[one(item) for item in arg] if isinstance(arg, list) else one(arg) for arg in self.args]


@dataclass
class Graph:
    """Calls in order, from flat inputs to one flat output."""

    inputs: list[Buffer]
    calls: list[Call]
    output: View
    guarded: bool = False  # the output is all NaN where one of torch's checks would have failed
    catches: bool = False  # the function might have handled an operation's exception
    dtype: torch.dtype = torch.float64  # the least precise that it computes in
    is_rolled: bool = False

    @cached_property
    def constants(self) -> list[Buffer]:
        """Those that the calls read, in order."""
        return list({view[0]: None for call in self.calls for view in call.views() if view[0].data is not None})

    def pruned(self) -> "Graph":
        """Without the calls that the output does not need."""
        needed, calls = {self.output.buffer}, []
        for call in reversed(self.calls):
            if call.outputs[0].buffer in needed or any(output.buffer in needed for output in call.outputs[1:]):
                calls.append(call)
                needed.update([view.buffer for view in call.views()])
        return replace(self, calls=calls[::-1])
