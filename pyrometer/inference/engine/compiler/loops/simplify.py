"""Rewrites that leave each step of a loop with only its own work."""

from collections.abc import Hashable
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import torch

from pyrometer.inference.engine.compiler.rules.moves import PLACINGS, placed
from pyrometer.inference.engine.graph import ACCUMULATE, WRITE, Buffer, Call, Graph, View

aten = torch.ops.aten
_SMALL_INDEX = 64  # elements


class Premises(NamedTuple):
    """The only constants whose values rolling looks at.

    indices: small ones that are merged if equal, as is the support that Pyro makes anew for each site.
    targets: those that are partly written over, and which serve as padding if they are all zeros.
    """

    indices: list[Buffer]
    targets: list[Buffer]

    @classmethod
    def of(cls, graph: Graph) -> "Premises":
        indices = [each for each in graph.constants if each.size <= _SMALL_INDEX and not each.dtype.is_floating_point]
        parts = [call.args[0] for call in graph.calls if call.op is WRITE and call.args[0].buffer.data is not None]
        return cls(indices, [part.buffer for part in parts if part.numel < part.buffer.size])

    def findings(self) -> tuple[list[int], list[bool]]:
        """For each index, the first that equals it; and for each target, whether it is all zeros."""
        first: dict[Hashable, int] = {}
        indices, targets = ([each.data for each in buffers if each.data is not None] for buffers in self)
        equal = [first.setdefault((data.dtype, *data.tolist()), number) for number, data in enumerate(indices)]
        return equal, [not data.any() for data in targets]


def simplified(graph: Graph) -> Graph:
    """`graph` with common subexpressions merged, whole copies dropped, and sums with a padded slice as updates."""
    premises = Premises.of(graph)
    equal, zeros = premises.findings()
    same = {each: premises.indices[first] for each, first in zip(premises.indices, equal, strict=True)}
    blank = set(compress(premises.targets, zeros))
    earlier: dict[Hashable, Call] = {}
    padded: dict[Buffer, Call] = {}
    calls = []
    for call in graph.calls:
        args, out = _moved(call.args, same), call.outputs[0]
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
        elif call.name in PLACINGS or (call.op is WRITE and args[0].buffer in blank):
            padded[out.buffer] = call
        calls.append(call)
    return replace(graph, calls=calls, output=_moved([graph.output], same)[0]).pruned()


def _moved(args: list[Any], same: dict[Buffer, Buffer]) -> list[Any]:
    moved = args.copy()
    for position, arg in enumerate(args):
        if type(arg) is View and arg[0] in same:
            moved[position] = View(same[arg[0]], *arg[1:])
        elif type(arg) is list:
            moved[position] = _moved(arg, same)
    return moved


def frozen(arg: Any) -> Hashable:
    """An argument as a key. Zero's sign is kept, which equality would drop."""
    if type(arg) is list:
        return tuple(map(frozen, arg))
    return arg.hex() if type(arg) is float else arg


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
