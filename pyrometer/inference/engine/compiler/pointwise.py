"""ATen's elementwise operations. Each takes its schema's arguments in order, numbers as `Lanes`."""

import operator
from collections.abc import Callable
from math import inf
from math import log as ln

from pyrometer.inference.engine.compiler import special as fn
from pyrometer.inference.engine.compiler.code import Lanes


def _intrinsic(name: str) -> Callable[[Lanes], Lanes]:
    return lambda x: x.intrinsic(name)


def _divide(x: Lanes, y: Lanes, rounding: str | None = None) -> Lanes:
    return (x / y).intrinsic(rounding) if rounding else x / y


def _clamp(x: Lanes, low: Lanes | None = None, high: Lanes | None = None) -> Lanes:
    x = x if low is None else fn.at_least(x, low)
    return x if high is None else fn.at_most(x, high)


def _logit(x: Lanes, eps: Lanes | None) -> Lanes:
    x = x if eps is None else _clamp(x, eps, 1 - eps)
    return fn.log(x / (1 - x))


def _times_log(x: Lanes, logarithm: Lanes) -> Lanes:
    return (x.equals(0) & logarithm.equals(logarithm)).where(0, x * logarithm)


def _round(x: Lanes, decimals: Lanes | None = None) -> Lanes:
    scale = 1 if decimals is None else 10 ** (decimals.literal or 0)
    return (x * scale).intrinsic("roundeven") / scale


def cross_entropy(logit: Lanes, target: Lanes) -> Lanes:
    return fn.softplus(logit) - target * logit


POINTWISE: dict[str, Callable[..., Lanes]] = {
    "add": lambda x, y, alpha: x + alpha * y,
    "sub": lambda x, y, alpha: x - alpha * y,
    "rsub": lambda x, y, alpha: y - alpha * x,
    "mul": operator.mul,
    "div": _divide,
    "floor_divide": lambda x, y: _divide(x, y, "floor"),
    "remainder": lambda x, y: x - y * _divide(x, y, "floor"),
    "addcmul": lambda x, y, z, value: x + value * y * z,
    "addcdiv": lambda x, y, z, value: x + value * y / z,
    "lerp": lambda x, y, weight: x + weight * (y - x),
    "neg": operator.neg,
    "abs": abs,
    "sign": fn.sign,
    "sgn": fn.sign,
    "reciprocal": lambda x: 1 / x,
    "pow": fn.power,
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "round": _round,
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "sin", "cos")},
    "exp": fn.exp,
    "exp2": lambda x: fn.exp(x * ln(2)),
    "expm1": fn.expm1,
    "log": fn.log,
    "log2": lambda x: fn.log(x) / ln(2),
    "log10": lambda x: fn.log(x) / ln(10),
    "log1p": fn.log1p,
    "logaddexp": fn.logaddexp,
    "logit": _logit,
    "xlogy": lambda x, y: _times_log(x, fn.log(y)),
    "special_xlog1py": lambda x, y: _times_log(x, fn.log1p(y)),
    "lgamma": fn.lgamma,
    "digamma": fn.digamma,
    "sigmoid": fn.sigmoid,
    "sigmoid_backward": lambda grad, y: grad * y * (1 - y),
    "tanh": fn.tanh,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "softplus": lambda x, beta, limit: (x * beta > limit).where(x, fn.softplus(x * beta) / beta),
    "softplus_backward": lambda grad, x, beta, limit: (x * beta > limit).where(grad, grad * fn.sigmoid(x * beta)),
    "log_sigmoid_forward": lambda x: -fn.softplus(-x),
    "relu": lambda x: fn.at_least(x, 0),
    "threshold_backward": lambda grad, x, limit: (x <= limit).where(0, grad),
    "leaky_relu": lambda x, slope: (x > 0).where(x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, _: (x > 0).where(grad, grad * slope),
    "silu": lambda x: x * fn.sigmoid(x),
    "silu_backward": lambda grad, x: grad * fn.sigmoid(x) * (1 + x * (1 - fn.sigmoid(x))),
    "clamp": _clamp,
    "clamp_min": fn.at_least,
    "clamp_max": fn.at_most,
    "maximum": fn.maximum,
    "minimum": fn.minimum,
    "where": lambda test, yes, no: test.where(yes, no),
    "masked_fill": lambda x, test, value: test.where(value, x),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": Lanes.equals,
    "ne": Lanes.differs,
    "isnan": lambda x: x.differs(x),
    "isinf": lambda x: abs(x).equals(inf),
    "isneginf": lambda x: x.equals(-inf),
    "isposinf": lambda x: x.equals(inf),
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
}
