"""The traced tier: a graph's operations, each run once for all chains by `torch.vmap`."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from pyrometer.inference.engine.graph import WRITE, Buffer, Call, Graph, View
from pyrometer.inference.engine.schemas import by_schema

EVERY_CHAIN = -1
_UNTAGGED_POINTWISE = ("_standard_gamma_grad", "_dirichlet_grad")  # which do not broadcast, either


def run_call(call: Call, value_of: Callable[[View], Tensor], double: bool, faulted: set[int]) -> list[Tensor]:
    """The call's outputs, with a leading dimension for chains. `value_of` adds one for views that vary.

    Chains for whose values it raises are added to `faulted`.
    """
    views = list(call.views())
    values = [value_of(view) for view in views]
    dims = tuple(0 if value.ndim > view.ndim else None for value, view in zip(values, views, strict=True))
    one = partial(_invoke, call, double)
    if 0 not in dims:
        return [output[None] for output in _attempt(call, one, values, partial(faulted.add, EVERY_CHAIN))]
    with suppress(IndexError, RuntimeError):  # one chain's values are out of its domain, or vmap refuses it
        if torch.Tag.pointwise in call.op.tags or call.name in _UNTAGGED_POINTWISE:
            ndim = call.outputs[0].ndim  # broadcasting batches it, at a tenth of vmap's overhead
            spread = [
                v if dim is None else v[(slice(None), *[None] * (ndim + 1 - v.ndim))]
                for v, dim in zip(values, dims, strict=True)
            ]
            return list(one(*(torch.broadcast_tensors(*spread) if call.name in _UNTAGGED_POINTWISE else spread)))
        if _has_batching_rule(call.op):
            return list(torch.vmap(one, dims)(*values))
    results = []
    for chain in range(len(values[dims.index(0)])):
        row = [v if dim is None else v[chain] for v, dim in zip(values, dims, strict=True)]
        results.append(_attempt(call, one, row, partial(faulted.add, chain)))
    return [torch.stack(outputs) for outputs in zip(*results, strict=True)]


@cache
def _has_batching_rule(op: Any) -> bool:
    """Without one, vmap would loop over the chains just as we do, and warn each time."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "FuncTorchBatched")


def _invoke(call: Call, double: bool, *values: Tensor) -> tuple[Tensor, ...]:
    args = call.given(values)
    if double:
        args = [_doubled(arg) for arg in args]
    if call.name == "log_sigmoid_backward":  # its kernel warns when broadcast, and its third argument differs by device
        return (args[0] * (-args[1]).sigmoid(),)
    positional, named = by_schema(call.op, args)
    result = call.op(*positional, **named)
    return tuple(item for item in (result if isinstance(result, list | tuple) else [result]) if item is not None)


def _doubled(arg: Any) -> Any:
    if isinstance(arg, list):
        return [_doubled(item) for item in arg]
    if isinstance(arg, Tensor) and arg.is_floating_point():
        return arg.double()
    return torch.float64 if isinstance(arg, torch.dtype) and arg.is_floating_point else arg


def _attempt(call: Call, one: Callable[..., Any], values: list[Tensor], note: Callable[[], None]) -> Sequence[Tensor]:
    try:
        return one(*values)
    except (IndexError, RuntimeError) as error:
        if values[0].is_cuda and not isinstance(
            error, torch.linalg.LinAlgError
        ):  # the device's trouble, or a capture's
            raise
        note()
        return [values[0].new_zeros(output.shape, dtype=output.buffer.dtype) for output in call.outputs]


def _unmasked(call: Call) -> Call:
    """With fixed masks turned into indices, which a GPU would otherwise stop to count at every run."""
    if call.name not in ("index", "index_put"):
        return call
    indices: list[View | None] = []
    for index in call.args[1]:
        if index is None or index.buffer.dtype != torch.bool or index.buffer.data is None:
            indices.append(index)
        else:
            for each in index.of(index.buffer.data).nonzero().T:
                indices.append(View.dense(Buffer(len(each), each.dtype, False, each.contiguous()), each.shape))
    return Call(call.op, [call.args[0], indices, *call.args[2:]], call.outputs)


class Traced:
    """Runs a graph on inputs of shape (size, chains), or (size,) where shared. Returns (size, chains).

    dithered: the last digits of lgamma and digamma vary from call to call, which shows where their terms cancel.
    """

    def __init__(self, graph: Graph, double: bool = False, dithered: bool = False) -> None:
        graph = replace(graph, calls=[_unmasked(call) for call in graph.calls])
        self.graph, self.double = graph, double
        self.dither = (1 + 1e-15 * math.sin(step**2) for step in count()) if dithered else None
        self.constants: dict[Buffer, Tensor] = {}
        last = {view.buffer: call for call in graph.calls for view in call.views()}
        self.spent: dict[Call, list[Buffer]] = {call: [] for call in graph.calls}
        for buffer, call in last.items():
            if buffer is not graph.output.buffer:
                self.spent[call].append(buffer)

    def in_turn(self, inputs: Sequence[Tensor], chains: int) -> Tensor:
        """The same, a chain at a time, with no operation batched."""
        rows = ([flat[:, chain].contiguous() if flat.ndim == 2 else flat for flat in inputs] for chain in range(chains))
        return torch.cat([self(row, 0) for row in rows], 1)

    def __call__(self, inputs: Sequence[Tensor], chains: int) -> Tensor:
        flats = {buffer: flat.t() for buffer, flat in zip(self.graph.inputs, inputs, strict=True)}
        faulted: set[int] = set()

        def flat_of(buffer: Buffer) -> Tensor:
            if buffer.data is None:
                return flats[buffer]
            if buffer not in self.constants:  # torch lets CPU scalars and indices into GPU work, but not into a replay
                self.constants[buffer] = buffer.data.to(inputs[0].device)
            return self.constants[buffer]

        def value_of(view: View) -> Tensor:
            return view.of(flat_of(view.buffer))

        for call in self.graph.calls:
            if call.op == WRITE:
                target, value = call.args
                flat = self._empty(call.outputs[0].buffer, chains, inputs[0].device)
                target.of(flat.copy_(flat_of(target.buffer))).copy_(value_of(value.expand(target.shape)))
                flats[call.outputs[0].buffer] = flat
            else:
                for view, output in zip(call.outputs, run_call(call, value_of, self.double, faulted), strict=True):
                    if self.dither and call.name in ("lgamma", "digamma"):
                        output = output * next(self.dither)
                    flats[view.buffer] = self._stored(
                        view, output if view.buffer.varying and chains else output[0], chains
                    )
            for buffer in self.spent[call]:
                flats.pop(buffer, None)
        result = value_of(self.graph.output).expand(chains or 1, -1).t().contiguous()
        if faulted:
            result = result.clone()  # it may be an input, or a constant
            result[:, slice(None) if EVERY_CHAIN in faulted else sorted(faulted)] = torch.nan
        return result

    def _stored(self, view: View, value: Tensor, chains: int) -> Tensor:
        """`value` laid out as it was when traced, which later views count on."""
        value = value if self.double else value.to(view.buffer.dtype)
        if view == View.dense(view.buffer, view.shape) and view.numel == view.buffer.size:
            return value.reshape(*value.shape[: value.ndim - view.ndim], view.numel)
        flat = self._empty(view.buffer, chains, value.device)
        view.of(flat).copy_(value)
        return flat

    def _empty(self, buffer: Buffer, chains: int, device: torch.device) -> Tensor:
        dtype = _doubled(buffer.dtype) if self.double else buffer.dtype
        return torch.empty(
            (chains, buffer.size) if buffer.varying and chains else buffer.size, dtype=dtype, device=device
        )
