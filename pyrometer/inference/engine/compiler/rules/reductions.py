"""Sums, extremes, softmaxes and scans."""

import operator
from collections.abc import Sequence
from math import inf
from typing import Any

import torch

from pyrometer.inference.engine.compiler import matrix, special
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


def _extreme(combine: str, position_only: bool) -> Rule:
    def apply(low: Lowering, out: View, x: View, dim: Any = None, *_: Any) -> Any:
        if dim is None:
            return None if position_only else _reduction(combine)(low, out, x)
        if isinstance(dim, View) or not x.ndim:
            return None
        [dim] = _dims(x, dim)
        best, last = low.reduce(combine, x, [dim]), x.shape[dim] - 1
        order = low.constant(torch.arange(last + 1).reshape(-1, *[1] * (x.ndim - 1 - dim)))
        first = low.reduce("min", low.map(lambda x, best, i: x.equals(best).where(i, last), x, best, order), [dim])
        return [_kept(result, [dim], out) for result in ([first] if position_only else [best, first])]

    return apply


for _combine in ("max", "min"):
    rule(_combine)(_extreme(_combine, position_only=False))
    rule(f"arg{_combine}")(_extreme(_combine, position_only=True))


def _shifted_exp(low: Lowering, x: View, dims: Sequence[int]) -> tuple[View, View, View]:
    """A shift that keeps exp(x - shift) from overflowing, those terms, and their sum."""
    shift = low.map(lambda top: (abs(top) < inf).where(top, 0), low.reduce("max", x, dims))
    terms = low.map(lambda x, shift: special.exp(x - shift), x, shift)
    return shift, terms, low.reduce("add", terms, dims)


@rule("logsumexp")
def _logsumexp(low: Lowering, out: View, x: View, dims: Any, *_: Any) -> View:
    shift, _, total = _shifted_exp(low, x, _dims(x, dims))
    return _kept(low.map(lambda shift, total: shift + special.log(total), shift, total), _dims(x, dims), out)


@rule("_log_softmax")
def _log_softmax(low: Lowering, out: View, x: View, dim: int, _: bool) -> View:
    return low.map(operator.sub, x, _logsumexp(low, x, x, dim))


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
