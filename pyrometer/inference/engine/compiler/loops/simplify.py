"""Rewrites that leave each step of a loop with only its own work."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from pyrometer.inference.engine.compiler.rules.moves import PLACINGS, placed
from pyrometer.inference.engine.graph import ACCUMULATE, WRITE, Buffer, Call, Graph, View

aten = torch.ops.aten
_SMALL_INDEX = 64  # elements


def simplified(graph: Graph) -> Graph:
    """`graph` with common subexpressions merged, whole copies dropped, and sums with a padded slice as updates."""
    same = equal_indices(graph)
    earlier: dict[Hashable, Call] = {}
    padded: dict[Buffer, Call] = {}
    calls = []

    def moved(arg: Any) -> Any:
        if type(arg) is View:
            return View(same[arg[0]], *arg[1:]) if arg[0] in same else arg
        return [moved(item) for item in arg] if type(arg) is list else arg

    for call in graph.calls:
        args, out = [moved(arg) for arg in call.args], call.outputs[0]
        if copied := _copied(call.op, args, out):
            same[out.buffer] = copied
            continue
        call = Call(call.op, args, call.outputs, call.checked)
        first = earlier.setdefault((id(call.op), call.checked, out[1:], out.buffer.dtype, *map(frozen, args)), call)
        if first is not call:
            same.update((own.buffer, kept.buffer) for own, kept in zip(call.outputs, first.outputs, strict=True))
            continue
        if call.op is aten.add.Tensor and padded:
            call = _as_update(call, padded) or call
        elif call.name in PLACINGS or (call.op is WRITE and is_blank(args[0].buffer)):
            padded[out.buffer] = call
        calls.append(call)
    return replace(graph, calls=calls, output=moved(graph.output)).pruned()


def frozen(arg: Any) -> Hashable:
    """An argument as a key. Zero's sign is kept, which equality would drop."""
    if type(arg) is list:
        return tuple(map(frozen, arg))
    return arg.hex() if type(arg) is float else arg


def is_index(buffer: Buffer) -> bool:
    """Whether it is a constant that is known by its values, as is the support that Pyro makes anew for each site."""
    return buffer.data is not None and buffer.size <= _SMALL_INDEX and not buffer.dtype.is_floating_point


def is_blank(buffer: Buffer) -> bool:
    return buffer.data is not None and not buffer.data.any()


def equal_indices(graph: Graph) -> dict[Buffer, Buffer]:
    first: dict[Hashable, Buffer] = {}
    found = {buffer: buffer.data for buffer in graph.constants if is_index(buffer)}
    return {b: first.setdefault((b.dtype, *data.tolist()), b) for b, data in found.items() if data is not None}


def _copied(op: Any, args: list[Any], out: View) -> Buffer | None:
    """The buffer, if any, of which the call makes an exact copy."""
    if op is not WRITE and op is not aten.clone.default:
        return None
    target, source = args if op is WRITE else (out, args[0])
    whole = target.numel == target.buffer.size == source.buffer.size and source.buffer.data is None
    return source.buffer if whole and target[1:] == source[1:] and out.buffer.dtype == source.buffer.dtype else None


def _as_update(call: Call, padded: dict[Buffer, Call]) -> Call | None:
    """Autograd pads the gradient of `x[t]` with zeros and adds it to that of `x`, which is quadratic in all."""
    (left, right, alpha), out = call.args, call.outputs[0]
    if alpha != 1 or type(left) is not View or type(right) is not View:
        return None
    for total, term in ((left, right), (right, left)):
        padding, buffer = padded.get(term.buffer), total.buffer
        if not (padding and total[1:] == term[1:] == out[1:] and buffer.dtype == term.buffer.dtype == out.buffer.dtype):
            continue
        if buffer.size == term.buffer.size == out.buffer.size == out.numel:
            if padding.op is WRITE:
                return Call(ACCUMULATE, [padding.args[0]._replace(buffer=buffer), padding.args[1]], [out.buffer.whole])
            if term == padding.outputs[0]:
                target = placed(padding.name, total, padding.args[1:])
                return Call(ACCUMULATE, [target, padding.args[0]], [out.buffer.whole])
    return None
