"""What each ATen operation means, as statements."""

from collections.abc import Sequence
from math import nan
from typing import Any

import torch

from pyrometer.inference.engine.compiler.lowering import Kernel, Lowering, same
from pyrometer.inference.engine.compiler.pointwise import POINTWISE
from pyrometer.inference.engine.compiler.rules import algebra, moves, reductions  # noqa: F401 (they fill the table)
from pyrometer.inference.engine.compiler.rules.elementwise import truth
from pyrometer.inference.engine.compiler.rules.table import RULES
from pyrometer.inference.engine.graph import REPEAT, Buffer, Call, Graph, View

_LITERALS = (0.0, 1.0, -1.0, 2.0)  # constants that simplify arithmetic; all others stay out of the code
_STEPS = {"eq", "ne", "lt", "le", "gt", "ge", "floor", "ceil", "trunc", "floor_divide", "remainder", "fmod"}
_GROWING = {"add", "sub", "rsub", "mul", "div", "floor_divide", "neg", "abs", "pow", "addcmul", "sum", "prod"}
_GROWING |= {"cumsum", "cumprod", "mm", "bmm", "mv", "dot", "addmm", "addmv", "baddbmm"}
WRAPPING = (torch.uint8, torch.int8, torch.int16)  # they wrap around, and lanes do not
_INTEGERS = (torch.int32, torch.int64)


def lower(graph: Graph, output: View) -> Lowering:
    """The steps that compute `graph` into `output`."""
    low = Lowering(graph.inputs)
    read = {graph.output.buffer, *(view.buffer for call in graph.calls for view in call.views())}
    low.unchecked = read & {call.outputs[0].buffer for call in graph.calls if not call.checked}
    low.compared = _compared(graph)
    for call in graph.calls:
        lower_call(low, call)
    if not low.overflows:
        low.build(low.starting_from(output, graph.output), output.buffer)
        return low
    overflowed = low.overflows[0]
    for each in low.overflows[1:]:
        overflowed = low.map(POINTWISE["logical_or"], overflowed, each)
    low.put(output, POINTWISE["where"], overflowed, nan, low.resolve(graph.output))
    return low


def lower_call(low: Lowering, call: Call) -> None:
    dtype = call.outputs[0].buffer.dtype
    if not dtype.is_floating_point:
        held = [view.of(view.buffer.data) for view in call.views() if view.buffer.data is not None]
        refuse_large_integers([*held, *(call.args if call.name in POINTWISE else ())])
    results = _apply(low, call)
    if results is None:
        results = _leave_to_torch(low, call)
        if dtype == torch.int64:
            results = [low.exact(results[0], dtype), *results[1:]]
    elif dtype in _INTEGERS and call.name in _GROWING and isinstance(results, View):
        results = low.exact(results, dtype)
    for layout, result in zip(call.outputs, results if isinstance(results, list) else [results], strict=False):
        low.bound[layout.buffer] = (layout, result.expand(layout.shape) if isinstance(result, View) else result)


def _compared(graph: Graph) -> set[Buffer]:
    """The buffers that lead to a step function, by elementwise operations alone."""
    found: set[Buffer] = set()
    for call in reversed(graph.calls):
        out = call.outputs[0].buffer
        steps = call.name in _STEPS or call.name == REPEAT or (call.name == "_to_copy" and out.dtype in _INTEGERS)
        if steps or (out in found and (call.name in POINTWISE or call.name in ("clone", "_to_copy"))):
            found.update(view.buffer for view in call.views())
    return found


def refuse_large_integers(values: Sequence[Any]) -> None:
    held = [each for each in values if isinstance(each, torch.Tensor) and each.dtype == torch.int64]
    large = any(((each > 2**53) | (each < -(2**53))).any() for each in held)
    if large or any(type(each) is int and abs(each) > 2**53 for each in values):
        raise RuntimeError("it holds integers that are too large for float64")


def _apply(low: Lowering, call: Call) -> Any:
    out = call.outputs[0]
    if out.buffer.dtype in WRAPPING:
        return None
    if out.buffer.dtype in _INTEGERS and _casts_or_inverts(call):
        return None
    if call.name in RULES:
        fn, raw = RULES[call.name]
        result = fn(low, out, *(call.args if raw else call.mapped(low.resolve)))
        if result is not None:
            return result
    name = call.name.replace("bitwise", "logical") if out.buffer.dtype == torch.bool else call.name
    if name not in POINTWISE:
        return None
    operands = call.mapped(lambda view: _literal(low.resolve(view)))
    if not any(isinstance(each, View) for each in operands):
        operands = call.mapped(low.resolve)
    result = low.map(POINTWISE[name], *operands)
    return low.map(truth, result) if out.buffer.dtype == torch.bool and name == "add" else result


def _casts_or_inverts(call: Call) -> bool:
    """For an integer result: whether fractions arise on the way, which torch cuts off."""
    if call.name == "pow":
        return not isinstance(call.args[1], int) or call.args[1] < 0
    return call.name in ("sum", "prod", "cumsum", "cumprod") and call.args[0].buffer.dtype.is_floating_point


def _literal(view: View) -> View | float:
    data = view.buffer.data
    return data.item() if data is not None and len(data) == 1 and data.item() in _LITERALS else view


def _leave_to_torch(low: Lowering, call: Call) -> list[View]:
    tracked = [view for view in call.views() if view.buffer.data is None]
    reads = [low.map(same, low.resolve(view)) for view in tracked]
    writes = [low.fresh(output.shape, *reads) for output in call.outputs]
    low.steps.append(Kernel(writes, reads, sum(view.numel for view in reads + writes) * 10, call=call, every_lane=True))
    return writes
