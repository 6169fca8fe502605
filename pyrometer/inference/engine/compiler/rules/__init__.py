"""What each ATen operation means, as statements."""

from typing import Any

import torch

from pyrometer.inference.engine.compiler.lowering import Kernel, Lowering, same
from pyrometer.inference.engine.compiler.pointwise import POINTWISE
from pyrometer.inference.engine.compiler.rules import algebra, moves, reductions  # noqa: F401 (they fill the table)
from pyrometer.inference.engine.compiler.rules.elementwise import truth
from pyrometer.inference.engine.compiler.rules.table import RULES
from pyrometer.inference.engine.graph import Call, Graph, View

_LITERALS = (0.0, 1.0, -1.0, 2.0, 0.5)  # constants that simplify arithmetic; all others stay out of the code


def lower(graph: Graph, output: View) -> Lowering:
    """The steps that compute `graph` into `output`."""
    low = Lowering(graph.inputs)
    read = {graph.output.buffer, *(view.buffer for call in graph.calls for view in call.views())}
    low.unchecked = read & {call.outputs[0].buffer for call in graph.calls if not call.checked}
    for call in graph.calls:
        results = _apply(low, call)
        results = _leave_to_torch(low, call) if results is None else results
        for layout, result in zip(call.outputs, results if isinstance(results, list) else [results], strict=False):
            low.bound[layout.buffer] = (layout, result.expand(layout.shape) if isinstance(result, View) else result)
    low.build(low.starting_from(output, graph.output), output.buffer)
    return low


def _apply(low: Lowering, call: Call) -> Any:
    out = call.outputs[0]
    if out.buffer.dtype in (torch.uint8, torch.int8, torch.int16):  # they wrap around, and lanes do not
        return None
    if call.name in RULES:
        fn, raw = RULES[call.name]
        result = fn(low, out, *(call.args if raw else call.mapped(low.resolve)))
        if result is not None:
            return result
    name = call.name.replace("bitwise", "logical") if out.buffer.dtype == torch.bool else call.name
    if name not in POINTWISE:
        return None
    result = low.map(POINTWISE[name], *call.mapped(lambda view: _literal(low.resolve(view))))
    return low.map(truth, result) if out.buffer.dtype == torch.bool and name == "add" else result


def _literal(view: View) -> View | float:
    data = view.buffer.data
    return data.item() if data is not None and len(data) == 1 and data.item() in _LITERALS else view


def _leave_to_torch(low: Lowering, call: Call) -> list[View]:
    tracked = [view for view in call.views() if view.buffer.data is None]
    reads = [low.map(same, low.resolve(view)) for view in tracked]
    writes = [low.fresh(output.shape, *reads) for output in call.outputs]
    low.steps.append(Kernel(writes, reads, sum(view.numel for view in reads + writes) * 10, call=call))
    return writes
