"""A backward pass in which zero absorbs everything: 0 × ∞, 0 × NaN and 0 / 0 are all 0.

Autograd sends a zero into a masked row or the unused branch of a `where`, meets a NaN or an infinite derivative
there, and spoils the gradient of a density that is itself finite. The density is never touched by this.
"""

from typing import Any

import torch
from torch import Tensor

from pyrometer.inference.engine.tracer import Interceptor

_PRODUCTS = ("mm", "mv", "bmm", "dot")
_ELEMENTWISE = ("sigmoid", "tanh", "softplus", "log_sigmoid", "logit", "silu", "gelu", "elu")
_SCALING = (
    "div",
    "xlogy",
    "special_xlog1py",
    *(f"{name}_backward" for name in _ELEMENTWISE),
)  # each is linear in its first argument


class Absorbing(Interceptor):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name in _PRODUCTS:
            return op(*(_finite(each) for each in args), **kwargs)
        result = op(*args, **kwargs)
        if name in ("_log_softmax_backward_data", "_softmax_backward_data"):
            return torch.where(result.isnan() & (args[0] == 0).all(args[2], keepdim=True), 0, result)
        if (name == "mul" or name in _SCALING) and result.is_floating_point():
            zero = (args[0] == 0) | (args[1] == 0) if name == "mul" else args[0] == 0
            return torch.where(zero & result.isnan(), 0, result)
        return result


def _finite(factor: Tensor) -> Tensor:
    return torch.where(factor.isnan(), 0, factor) if factor.layout == torch.strided else factor
