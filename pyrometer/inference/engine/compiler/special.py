"""exp, log and their kin on whole vectors, to about 1e-13. LLVM would call libm a lane at a time."""

from collections.abc import Sequence
from math import factorial, inf, nan, pi, sqrt
from math import log as ln

from pyrometer.inference.engine.compiler.code import Lanes, Number, bits_of, subroutine

_LN2_HIGH = 0.693145751953125  # few enough bits that its product with an exponent is exact
_LN2_LOW = 1.42860682030941723212e-6
_ROUNDER = 1.5 * 2**52  # adding it leaves the nearest integer in a number's lowest bits
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)  # B₂, B₄, ...
_SHIFT = 8  # from here up, the asymptotic series below have converged


def _polynomial(x: Lanes, coefficients: Sequence[Number]) -> Lanes:
    """Σ cₖ xᵏ by Estrin's scheme, whose products do not wait on one another."""
    if len(coefficients) == 1:
        return x.code.lift(coefficients[0])
    pairs = [low + x * high for low, high in zip(coefficients[::2], coefficients[1::2], strict=False)]
    terms = [*pairs, *coefficients[2 * len(pairs) :]]
    return _polynomial(x * x if len(terms) > 1 else x, terms)


def _twice_atanh(s: Lanes, terms: int) -> Lanes:
    """log((1 + s) / (1 - s))"""
    return s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(terms)])


def at_least(x: Lanes, low: Number) -> Lanes:
    return (x < low).where(low, x)


def at_most(x: Lanes, high: Number) -> Lanes:
    return (x > high).where(high, x)


def maximum(x: Lanes, y: Lanes) -> Lanes:
    return ((x > y) | x.differs(x)).where(x, y)


def minimum(x: Lanes, y: Lanes) -> Lanes:
    return ((x < y) | x.differs(x)).where(x, y)


def sign(x: Lanes) -> Lanes:
    return (x > 0) - (x < 0)


@subroutine
def exp(x: Lanes) -> Lanes:
    """2ⁿ eʳ with |r| ≤ ln 2 / 2. At the two limits the exponent's bits spell exactly 0 and infinity."""
    x = at_least(at_most(x, 710), -709.1)
    rounded = x * (1 / ln(2)) + _ROUNDER
    n = rounded - _ROUNDER
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    return _polynomial(r, [1 / factorial(k) for k in range(12)]) * rounded.on_bits(("add", 1023), ("shl", 52))


@subroutine
def log(x: Lanes) -> Lanes:
    """n ln 2 + log m, where x = 2ⁿ m and √½ ≤ m < √2."""
    carry = ("add", bits_of(1.0) - bits_of(sqrt(0.5)))
    n = x.on_bits(carry, ("lshr", 52), ("or", bits_of(2.0**52))) - (2.0**52 + 1023)
    m = x.on_bits(carry, ("and", (1 << 52) - 1), ("add", bits_of(sqrt(0.5))))
    usual = n * ln(2) + _twice_atanh((m - 1) / (m + 1), 9)
    return (x > 0).where((x < inf).where(usual, inf), x.equals(0).where(-inf, nan))


@subroutine
def log1p(x: Lanes) -> Lanes:
    rounded = 1 + x
    return log(rounded) + (abs(x) < 0.5).where((x - (rounded - 1)) / rounded, 0)


@subroutine
def expm1(x: Lanes) -> Lanes:
    return (abs(x) < 0.3).where(x * _polynomial(x, [1 / factorial(k + 1) for k in range(12)]), exp(x) - 1)


def softplus(x: Lanes) -> Lanes:
    small = exp(-abs(x))
    return at_least(x, 0) + _twice_atanh(small / (2 + small), 13)


def sigmoid(x: Lanes) -> Lanes:
    small = exp(-abs(x))
    return (x < 0).where(small, 1) / (1 + small)


def tanh(x: Lanes) -> Lanes:
    drop = expm1(-2 * abs(x))
    return (x < 0).where(drop, -drop) / (2 + drop)


def logaddexp(x: Lanes, y: Lanes) -> Lanes:
    return maximum(x, y) + softplus(x.equals(y).where(0, -abs(x - y)))


def power(x: Lanes, y: Lanes) -> Lanes:
    if y.literal is not None and 2 * y.literal in range(-16, 17):
        whole, half = divmod(abs(y.literal), 1)
        result = x.intrinsic("sqrt") if half else x.code.lift(1)
        for _ in range(int(whole)):
            result = result * x
        return result if y.literal >= 0 else 1 / result
    size = exp(y * log(abs(x)))
    odd = (y / 2).intrinsic("floor").differs(y / 2)
    negative = y.intrinsic("floor").equals(y).where(odd.where(-size, size), nan)
    return (y.equals(0) | x.equals(1)).where(1, (x < 0).where(negative, size))


def _shifted(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """x + n ≥ 8, with the product x (x + 1) ... (x + n - 1) and its derivative."""
    product, slope = x, x.code.lift(1)
    for k in range(1, _SHIFT):
        product, slope = product * (x + k), slope * (x + k) + product
    small = x < _SHIFT
    return (x < -1).where(nan, small.where(x + _SHIFT, x)), small.where(product, 1), small.where(slope, 0)


@subroutine
def lgamma(x: Lanes) -> Lanes:
    """Stirling's series. Below -1 it is NaN but at the poles, where a count has passed its total."""
    y, product, _ = _shifted(x)
    series = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    value = (y - 0.5) * log(y) - y + ln(2 * pi) / 2 + _polynomial(1 / (y * y), series) / y - log(abs(product))
    pole = x.equals(inf) | ((x < 0) & x.equals(x.intrinsic("floor")))
    return (x.equals(1) | x.equals(2)).where(0, pole.where(inf, value))


@subroutine
def digamma(x: Lanes) -> Lanes:
    y, product, slope = _shifted(x)
    series = [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))]
    return log(y) - 0.5 / y - _polynomial(1 / (y * y), series) - slope / product
