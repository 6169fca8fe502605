"""ATen's elementwise operations. Each takes its schema's arguments in order, numbers as `Lanes`."""

import operator
from collections.abc import Callable
from math import inf, isnan

from pyrometer.inference.engine.compiler import special as fn
from pyrometer.inference.engine.compiler.code import Lanes


def _intrinsic(name: str) -> Callable[[Lanes], Lanes]:
    return lambda x: x.intrinsic(name)


def _add(x: Lanes, y: Lanes, alpha: Lanes) -> Lanes:
    """Torch fuses this product, too."""
    return x + y if alpha.literal == 1 else alpha.fma(y, x)


def _subtract(x: Lanes, y: Lanes, alpha: Lanes) -> Lanes:
    return x - y if alpha.literal == 1 else (-alpha).fma(y, x)


def _divide(x: Lanes, y: Lanes, rounding: str | None = None) -> Lanes:
    if rounding == "floor":
        return _floor_divide(x, y)
    return (x / y).intrinsic(rounding) if rounding else x / y


def _wraps(rest: Lanes, y: Lanes) -> Lanes:
    """Whether C's remainder and Python's differ."""
    return rest.differs(0) & ((y < 0) ^ (rest < 0))


def _remainder(x: Lanes, y: Lanes) -> Lanes:
    rest = x.fmod(y)
    return _wraps(rest, y).where(rest + y, rest)


def _floor_divide(x: Lanes, y: Lanes) -> Lanes:
    """Python's, which follows the exact remainder: 1 // 0.1 is 9."""
    rest = x.fmod(y)
    quotient = (x - rest) / y - _wraps(rest, y)
    whole = quotient.intrinsic("floor")
    whole = quotient.equals(0).where(whole.intrinsic("copysign", x / y), whole + (quotient - whole > 0.5))
    return y.equals(0).where(x / y, whole)


def _clamp(x: Lanes, low: Lanes | None = None, high: Lanes | None = None) -> Lanes:
    """A bound that is NaN gives NaN."""
    for bound, beyond in ((low, operator.lt), (high, operator.gt)):
        if bound is not None:
            is_number = bound.literal is not None and not isnan(bound.literal)
            x = (beyond(x, bound) if is_number else beyond(x, bound) | bound.differs(bound)).where(bound, x)
    return x


def _lerp(x: Lanes, y: Lanes, weight: Lanes) -> Lanes:
    """From the nearer end, so that both ends are exact."""
    near = abs(weight) < 0.5
    return near.where(weight, weight - 1).fma(y - x, near.where(x, y))


def _logit(x: Lanes, eps: Lanes | None) -> Lanes:
    x = x if eps is None else (x < eps).where(eps, (x > 1 - eps).where(1 - eps, x))
    return fn.log(x / (1 - x))


def _times_log(x: Lanes, y: Lanes, logarithm: Lanes) -> Lanes:
    return (x.equals(0) & y.equals(y)).where(0, x * logarithm)


def _round(x: Lanes, decimals: Lanes | None = None) -> Lanes:
    digits = 0 if decimals is None else decimals.literal or 0
    if digits < 0:
        return (x / 10**-digits).intrinsic("roundeven") * 10**-digits
    return (x * 10**digits).intrinsic("roundeven") / 10**digits


def cross_entropy(logit: Lanes, target: Lanes) -> Lanes:
    return (1 - target).fma(logit, fn.softplus(logit, negated=True))


POINTWISE: dict[str, Callable[..., Lanes]] = {
    "add": _add,
    "sub": _subtract,
    "rsub": lambda x, y, alpha: _subtract(y, x, alpha),
    "mul": operator.mul,
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": Lanes.fmod,
    "addcmul": lambda x, y, z, value: (value * y).fma(z, x),
    "addcdiv": lambda x, y, z, value: x + value * y / z,
    "lerp": _lerp,
    "neg": operator.neg,
    "abs": abs,
    "sign": fn.sign,
    "sgn": fn.sign,
    "reciprocal": lambda x: 1 / x,
    "pow": fn.power,
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "round": _round,
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "sin", "cos", "log10")},
    "exp": fn.exp,
    "exp2": fn.exp2,
    "expm1": fn.expm1,
    "log": fn.log,
    "log2": fn.log2,
    "log1p": fn.log1p,
    "logaddexp": fn.logaddexp,
    "logit": _logit,
    "xlogy": lambda x, y: _times_log(x, y, fn.log(y)),
    "special_xlog1py": lambda x, y: _times_log(x, y, fn.log1p(y)),
    "lgamma": fn.lgamma,
    "digamma": fn.digamma,
    "sigmoid": fn.sigmoid,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh": fn.tanh,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "softplus": lambda x, beta, limit: (x * beta > limit).where(x, fn.softplus(x * beta) / beta),
    "softplus_backward": lambda grad, x, beta, limit: (x * beta > limit).where(grad, grad * fn.logistic(x * beta)),
    "log_sigmoid_forward": lambda x: -fn.softplus(x, negated=True),
    "relu": lambda x: fn.at_least(x, 0),
    "threshold_backward": lambda grad, x, limit: (x <= limit).where(0, grad),
    "leaky_relu": lambda x, slope: (x > 0).where(x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, _: (x > 0).where(grad, grad * slope),
    "silu": lambda x: x * fn.sigmoid(x),
    "silu_backward": lambda grad, x: grad * fn.sigmoid(x) * (1 + x * (1 - fn.sigmoid(x))),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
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
