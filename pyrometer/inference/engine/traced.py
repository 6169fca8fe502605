"""The traced tier: a graph's operations, each run once for all chains by `torch.vmap`."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyrometer.inference.engine.graph import WRITE, Buffer, Call, Graph, View

_FLAGGED = ("linalg_cholesky_ex", "linalg_inv_ex")  # their second output says whether they failed


def run_call(call: Call, value_of: Callable[[View], Tensor], double: bool) -> list[Tensor]:
    """The call's outputs, with a leading dimension for chains. `value_of` adds one for views that vary."""
    views = list(call.views())
    values = [value_of(view) for view in views]
    dims = tuple(0 if value.ndim > view.ndim else None for value, view in zip(values, views, strict=True))
    one = partial(_invoke, call, double)
    if 0 not in dims:
        return [output[None] for output in one(*values)]
    if torch.Tag.pointwise in call.op.tags:  # broadcasting batches it, at a tenth of vmap's overhead
        ndim = call.outputs[0].ndim
        spread = (
            v if dim is None else v[(slice(None), *[None] * (ndim + 1 - v.ndim))]
            for v, dim in zip(values, dims, strict=True)
        )
        return list(one(*spread))
    try:
        with warnings.catch_warnings(action="ignore"):  # vmap warns where it has to loop
            return list(torch.vmap(one, dims)(*values))
    except RuntimeError:  # no batching rule, or one chain's values are out of the operation's domain
        chains = len(values[dims.index(0)])
        rows = [[v if dim is None else v[i] for v, dim in zip(values, dims, strict=True)] for i in range(chains)]
        return [torch.stack(outputs) for outputs in zip(*(_or_nan(call, one, row) for row in rows), strict=True)]


def _invoke(call: Call, double: bool, *values: Tensor) -> tuple[Tensor, ...]:
    supply = iter(values)
    args = call.mapped(lambda _: next(supply))
    if double:
        args = [_doubled(arg) for arg in args]
    if call.name == "log_sigmoid_backward":  # its kernel warns when broadcast, and its third argument differs by device
        return (args[0] * (-args[1]).sigmoid(),)
    named = list(zip(call.op._schema.arguments, args, strict=True))
    result = call.op(
        *(arg for each, arg in named if not each.kwarg_only),
        **{each.name: arg for each, arg in named if each.kwarg_only},
    )
    if call.name in _FLAGGED:
        return torch.where(result[1][..., None, None] == 0, result[0], torch.nan), result[1]
    return tuple(item for item in (result if isinstance(result, list | tuple) else [result]) if item is not None)


def _doubled(arg: Any) -> Any:
    if isinstance(arg, list):
        return [_doubled(item) for item in arg]
    if isinstance(arg, Tensor) and arg.is_floating_point():
        return arg.double()
    return torch.float64 if isinstance(arg, torch.dtype) and arg.is_floating_point else arg


def _or_nan(call: Call, one: Callable[..., Sequence[Tensor]], values: list[Tensor]) -> Sequence[Tensor]:
    try:
        return one(*values)
    except torch.linalg.LinAlgError:
        return [values[0].new_full(output.shape, torch.nan) for output in call.outputs]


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
    """Runs a graph on inputs of shape (size, chains), or (size,) where shared. Returns (size, chains)."""

    def __init__(self, graph: Graph, double: bool = False) -> None:
        graph = replace(graph, calls=[_unmasked(call) for call in graph.calls])
        self.graph, self.double = graph, double
        self.constants: dict[Buffer, Tensor] = {}
        last = {view.buffer: call for call in graph.calls for view in call.views()}
        self.spent: dict[Call, list[Buffer]] = {call: [] for call in graph.calls}
        for buffer, call in last.items():
            if buffer is not graph.output.buffer:
                self.spent[call].append(buffer)

    def __call__(self, inputs: Sequence[Tensor], chains: int) -> Tensor:
        flats = {buffer: flat.t() for buffer, flat in zip(self.graph.inputs, inputs, strict=True)}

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
                for view, output in zip(call.outputs, run_call(call, value_of, self.double), strict=True):
                    flats[view.buffer] = self._stored(view, output if view.buffer.varying else output[0], chains)
            for buffer in self.spent[call]:
                flats.pop(buffer, None)
        return value_of(self.graph.output).expand(chains, -1).t().contiguous()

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
        return torch.empty((chains, buffer.size) if buffer.varying else buffer.size, dtype=dtype, device=device)
