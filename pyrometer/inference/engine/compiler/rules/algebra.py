"""Products, factorisations and triangles."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from pyrometer.inference.engine.compiler import matrix, triangular
from pyrometer.inference.engine.compiler.lowering import Lowering
from pyrometer.inference.engine.compiler.pointwise import POINTWISE
from pyrometer.inference.engine.compiler.rules.table import Rule, rule
from pyrometer.inference.engine.graph import View


@rule("mm", "bmm", "mv", "dot")
def _product(low: Lowering, out: View, left: Any, right: Any) -> View | None:
    return matrix.product(low, left, right)


@rule("addmm", "addmv", "baddbmm")
def _add_product(low: Lowering, out: View, x: View, left: Any, right: Any, beta: float, alpha: float) -> View | None:
    product = matrix.product(low, left, right)
    if product is None or not beta:
        return product and low.map(operator.mul, product, alpha)
    return low.map(lambda x, product: beta * x + alpha * product, x, product)


@rule("linalg_cholesky_ex")
def _cholesky(low: Lowering, out: View, x: View, upper: bool, _: bool) -> list[View] | None:
    # What LAPACK leaves in a failed factor depends on its build, so only torch can say.
    return None if upper or out.buffer in low.unchecked else triangular.cholesky(low, x)


@rule("cholesky_inverse")
def _cholesky_inverse(low: Lowering, out: View, factor: View, upper: bool) -> View:
    return triangular.cholesky_inverse(low, factor.transposed() if upper else factor)


@rule("linalg_solve_triangular")
def _solve(low: Lowering, out: View, a: View, b: View, upper: bool, left: bool, unit: bool) -> View:
    a, b = a.expand((*out.shape[:-2], *a.shape[-2:])), b.expand(out.shape)
    if left:
        return triangular.solve(low, a, b, upper, unit)
    return triangular.solve(low, a.transposed(), b.transposed(), not upper, unit).transposed()


def _triangle(cut: Callable[..., torch.Tensor]) -> Rule:
    def apply(low: Lowering, out: View, x: View, diagonal: int) -> View:
        return low.map(POINTWISE["where"], low.constant(cut(torch.ones(x.shape[-2:]), diagonal)), x, 0)

    return apply


rule("tril")(_triangle(torch.tril))
rule("triu")(_triangle(torch.triu))
