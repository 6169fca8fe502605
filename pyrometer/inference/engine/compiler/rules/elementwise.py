"""Elementwise operations that need more than a formula."""

import operator
from typing import Any

import torch

from pyrometer.inference.engine.compiler import special
from pyrometer.inference.engine.compiler.lowering import Assembly, Lowering
from pyrometer.inference.engine.compiler.pointwise import POINTWISE, cross_entropy
from pyrometer.inference.engine.compiler.rules.table import rule
from pyrometer.inference.engine.graph import View


def truth(x: Any) -> Any:
    return x.differs(0)


@rule("clone", "_to_copy")
def convert(low: Lowering, out: View, x: View, *_: Any) -> View:
    if out.buffer.dtype.is_floating_point:
        return x
    return low.map(truth if out.buffer.dtype == torch.bool else POINTWISE["trunc"], x)


@rule("add", raw=True)
def _add(low: Lowering, out: View, x: Any, y: Any, alpha: float) -> Assembly | None:
    if alpha == 1 and isinstance(y, View) and x[1:] == y[1:] == out[1:]:
        left, right = low.unbuilt(x), low.unbuilt(y)
        if left and right and right.additive:
            return Assembly(left.pieces + right.pieces, left.from_zero)
    return None


@rule("div")
def _divide(low: Lowering, out: View, x: Any, y: Any, rounding: str | None = None) -> View | None:
    """One reciprocal and many products are much cheaper than many quotients."""
    if rounding or not isinstance(y, View) or out.numel < 32 or y.buffer.size * 4 > out.numel:
        return None
    return low.map(operator.mul, x, low.map(POINTWISE["reciprocal"], y))


@rule("binary_cross_entropy_with_logits")
def _cross_entropy(low: Lowering, out: View, logit: View, target: View, *options: Any) -> View | None:
    return low.map(cross_entropy, logit, target) if options == (None, None, 0) else None


@rule("log_sigmoid_backward", raw=True)
def _log_sigmoid_backward(low: Lowering, out: View, grad: View, x: View, _scratch: View) -> View:
    return low.map(lambda g, x: g * special.sigmoid(-x), low.resolve(grad), low.resolve(x))
