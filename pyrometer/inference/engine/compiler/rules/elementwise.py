"""Elementwise operations that need more than a formula."""

import operator
from functools import cache
from math import inf, nan
from typing import Any

import torch

from pyrometer.inference.engine.compiler import special
from pyrometer.inference.engine.compiler.code import Lanes
from pyrometer.inference.engine.compiler.lowering import Assembly, Lowering
from pyrometer.inference.engine.compiler.pointwise import POINTWISE, cross_entropy
from pyrometer.inference.engine.compiler.rules.table import rule
from pyrometer.inference.engine.graph import View

_TINY = 2.0**-1020


def truth(x: Any) -> Any:
    return x.differs(0)


@rule("clone", "_to_copy", raw=True)
def convert(low: Lowering, out: View, x: View, *_: Any) -> View:
    dtype, source = out.buffer.dtype, low.resolve(x)
    if dtype.is_floating_point or dtype == x.buffer.dtype:
        return source
    if dtype == torch.bool:
        return low.map(truth, source)
    if x.buffer.dtype.is_floating_point:
        return low.map(_truncate, source, 2.0 ** (torch.iinfo(dtype).bits - 1), *_unrepresentable(dtype))
    return low.exact(source, dtype) if dtype.itemsize < x.buffer.dtype.itemsize else source


def _truncate(x: Lanes, limit: Lanes, below: Lanes, above: Lanes, neither: Lanes) -> Lanes:
    return (abs(x) < limit).where(x.intrinsic("trunc") + 0, (x < 0).where(below, (x > 0).where(above, neither)))


@cache
def _unrepresentable(dtype: torch.dtype) -> list[float]:
    """What -∞, ∞ and NaN become as integers, which is up to the CPU."""
    return torch.tensor([-inf, inf, nan], dtype=torch.float64, device="cpu").to(dtype).double().tolist()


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
    if out.buffer in low.compared:  # 49 × (1 / 49) is not 1
        return None
    if y.buffer.data is not None and (y.buffer.data.abs() > _TINY).all():
        return low.map(operator.mul, x, low.map(POINTWISE["reciprocal"], y))
    scale = low.map(_lifting, y)
    return low.map(_times_both, x, low.map(_lifted_reciprocal, y, scale), scale)


def _lifting(y: Lanes) -> Lanes:
    """A factor that keeps the reciprocal of a subnormal number from overflowing."""
    return (abs(y) < _TINY).where(2.0**60, 1)


def _lifted_reciprocal(y: Lanes, scale: Lanes) -> Lanes:
    return 1 / (y * scale)


def _times_both(x: Lanes, first: Lanes, second: Lanes) -> Lanes:
    return x * first * second


@rule("binary_cross_entropy_with_logits")
def _cross_entropy(low: Lowering, out: View, logit: View, target: View, *options: Any) -> View | None:
    return low.map(cross_entropy, logit, target) if options == (None, None, 0) else None


@rule("log_sigmoid_backward", raw=True)
def _log_sigmoid_backward(low: Lowering, out: View, grad: View, x: View, _scratch: View) -> View:
    return low.map(lambda g, x: g * special.logistic(-x), low.resolve(grad), low.resolve(x))
