"""Sums, extremes, softmaxes and scans."""

import operator
from collections.abc import Sequence
from math import inf
from typing import Any

import torch

from pyrometer.inference.engine.compiler import matrix, special
from pyrometer.inference.engine.compiler.code import Lanes
from pyrometer.inference.engine.compiler.lowering import Lowering
from pyrometer.inference.engine.compiler.rules.elementwise import truth
from pyrometer.inference.engine.compiler.rules.table import Rule, rule
from pyrometer.inference.engine.graph import View


def _dims(view: View, dims: Sequence[int] | int | None) -> list[int]:
    chosen = [dims] if isinstance(dims, int) else dims or range(view.ndim)
    return [dim % view.ndim for dim in chosen] if view.ndim else []


def _kept(result: View, dims: Sequence[int], out: View) -> View:
    return result if result.ndim == out.ndim else result.without(*dims)


def _reduction(combine: str) -> Rule:
    def apply(low: Lowering, out: View, x: View, dims: Any = None, *_: Any) -> View:
        dims = _dims(x, None if isinstance(dims, torch.dtype) else dims)
        return _kept(low.reduce(combine, x, dims), dims, out)

    return apply


for _name, _combine in {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}.items():
    rule(_name)(_reduction(_combine))


@rule("any")
def _any(low: Lowering, out: View, x: View, *options: Any) -> View:
    return low.map(truth, _reduction("add")(low, out, low.map(truth, x), *options))


@rule("all")
def _all(low: Lowering, out: View, x: View, *options: Any) -> View:
    return _reduction("mul")(low, out, low.map(truth, x), *options)


@rule("mean")
def _mean(low: Lowering, out: View, x: View, *options: Any) -> View:
    return low.map(operator.truediv, _reduction("add")(low, out, x, *options), x.numel / max(out.numel, 1))


def _position(x: Lanes, best: Lanes, position: Lanes, last: Lanes) -> Lanes:
    """NaN counts as the extreme."""
    return (x.equals(best) | x.differs(x)).where(position, last)


def _extreme(combine: str, position_only: bool) -> Rule:
    def apply(low: Lowering, out: View, x: View, dim: Any = None, *_: Any) -> Any:
        dim = 0 if position_only and x.ndim == 1 else dim
        if dim is None:
            return None if position_only else _reduction(combine)(low, out, x)
        if isinstance(dim, View) or not x.ndim:
            return None
        [dim] = _dims(x, dim)
        best, last = low.reduce(combine, x, [dim]), x.shape[dim] - 1
        order = low.constant(torch.arange(last + 1).reshape(-1, *[1] * (x.ndim - 1 - dim)))
        first = low.reduce("min", low.map(_position, x, best, order, last), [dim])
        return [_kept(result, [dim], out) for result in ([first] if position_only else [best, first])]

    return apply


for _combine in ("max", "min"):
    rule(_combine)(_extreme(_combine, position_only=False))
    rule(f"arg{_combine}")(_extreme(_combine, position_only=True))


def _shifted_exp(low: Lowering, x: View, dims: Sequence[int]) -> tuple[View, View, View]:
    """The largest element, exp(x - largest), and their sum. As in torch, the sum is NaN if the largest is infinite."""
    top = low.reduce("max", x, dims)
    terms = low.map(lambda x, top: special.exp_of_negative(x - top), x, top)
    return top, terms, low.reduce("add", terms, dims)


@rule("logsumexp")
def _logsumexp(low: Lowering, out: View, x: View, dims: Any, *_: Any) -> View:
    top, _, total = _shifted_exp(low, x, _dims(x, dims))
    result = low.map(lambda top, total: (abs(top) < inf).where(top + special.log(total), top), top, total)
    return _kept(result, _dims(x, dims), out)


@rule("_log_softmax")
def _log_softmax(low: Lowering, out: View, x: View, dim: int, _: bool) -> View:
    top, _terms, total = _shifted_exp(low, x, _dims(x, dim))
    return low.map(lambda x, top, log_total: x - top - log_total, x, top, low.map(special.log, total))


@rule("_softmax")
def _softmax(low: Lowering, out: View, x: View, dim: int, _: bool) -> View:
    return low.map(operator.truediv, *_shifted_exp(low, x, _dims(x, dim))[1:])


@rule("_log_softmax_backward_data")
def _log_softmax_backward(low: Lowering, out: View, grad: View, y: View, dim: int, _: Any) -> View:
    return low.map(lambda g, y, total: g - special.exp(y) * total, grad, y, low.reduce("add", grad, _dims(y, dim)))


@rule("_softmax_backward_data")
def _softmax_backward(low: Lowering, out: View, grad: View, y: View, dim: int, _: Any) -> View:
    total = low.reduce("add", low.map(operator.mul, grad, y), _dims(y, dim))
    return low.map(lambda g, y, total: y * (g - total), grad, y, total)


rule("cumsum")(lambda low, out, x, dim, _: matrix.scan(low, "add", x, dim))
rule("cumprod")(lambda low, out, x, dim, _: matrix.scan(low, "mul", x, dim))
