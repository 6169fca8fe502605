"""exp, log and their kin on whole vectors, to about 1e-13. LLVM would call libm a lane at a time."""

from collections.abc import Callable, Sequence
from math import factorial, inf, nan, pi, sqrt
from math import log as ln
from sys import float_info

from pyrometer.inference.engine.compiler.code import Lanes, Number, bits_of, subroutine

_LN2_HIGH = 0.693145751953125  # few enough bits that its product with an exponent is exact
_LN2_LOW = 1.42860682030941723212e-6
_ROUNDER = 1.5 * 2**52  # adding it leaves the nearest integer in a number's lowest bits
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)  # B₂, B₄, ...
_EXP = [1 / factorial(k) for k in range(12)]
_SHIFT = 8  # from here up, the asymptotic series below have converged


def _polynomial(x: Lanes, coefficients: Sequence[Number]) -> Lanes:
    """Σ cₖ xᵏ by Estrin's scheme, whose products do not wait on one another."""
    if len(coefficients) == 1:
        return x.code.lift(coefficients[0])
    pairs = [x.fma(high, low) for low, high in zip(coefficients[::2], coefficients[1::2], strict=False)]
    terms = [*pairs, *coefficients[2 * len(pairs) :]]
    return _polynomial(x * x if len(terms) > 1 else x, terms)


def _twice_atanh(s: Lanes, terms: int) -> Lanes:
    """log((1 + s) / (1 - s))"""
    return s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(terms)])


def at_least(x: Lanes, low: float) -> Lanes:
    return (x < low).where(low, x)


def at_most(x: Lanes, high: float) -> Lanes:
    return (x > high).where(high, x)


def maximum(x: Lanes, y: Lanes) -> Lanes:
    return ((x > y) | x.differs(x)).where(x, y)


def minimum(x: Lanes, y: Lanes) -> Lanes:
    return ((x < y) | x.differs(x)).where(x, y)


def sign(x: Lanes) -> Lanes:
    return (x > 0) - (x < 0)


def is_whole(x: Lanes) -> Lanes:
    return x.intrinsic("floor").equals(x)


def _reduced(x: Lanes, bias: int) -> tuple[Lanes, Lanes]:
    """eʳ, and a number whose lowest bits are n + bias, where x = n ln 2 + r and |r| ≤ ln 2 / 2."""
    rounded = x.fma(1 / ln(2), _ROUNDER + bias)
    n = rounded - (_ROUNDER + bias)
    return _polynomial(n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x)), _EXP), rounded


def _scaled(x: Lanes, rounded: Lanes) -> Lanes:
    """2ⁿ x, where `rounded` ends in n + 2046. Two factors reach the subnormals and the largest numbers alike."""
    half = rounded.on_bits(("lshr", 1))
    return x * half.on_bits(("shl", 52)) * rounded.on_bits(("sub", half), ("shl", 52))


@subroutine
def exp(x: Lanes) -> Lanes:
    fraction, rounded = _reduced(x, 1023)
    return x.code.amended(fraction * rounded.on_bits(("shl", 52)), abs(x) > 708, lambda: _extreme_exp(x))


@subroutine
def _extreme_exp(x: Lanes) -> Lanes:
    """At the lower limit the factors' bits spell exactly 0, which spares the CPU an underflow."""
    return _scaled(*_reduced(at_least(at_most(x, 710), -2046 * ln(2)), 2046))


@subroutine
def exp_of_negative(x: Lanes) -> Lanes:
    """`exp` for x ≤ 0, with no branch: softmaxes and links meet -∞ all the time."""
    fraction, rounded = _reduced(at_least(x, -1087 * ln(2)), 1087)
    return fraction * (rounded.on_bits(("shl", 52)) * 2.0**-64)


@subroutine
def exp2(x: Lanes) -> Lanes:
    """Exact at whole numbers."""
    x = at_least(at_most(x, 1025), -2046)
    rounded = x + (_ROUNDER + 2046)
    return _scaled(_polynomial((x - (rounded - (_ROUNDER + 2046))) * ln(2), _EXP), rounded)


def _is_unusual(x: Lanes) -> Lanes:
    """Not NaN, which idle chains hold all the time."""
    return (x < float_info.min) | x.equals(inf)


def _split(x: Lanes) -> tuple[Lanes, Lanes]:
    """n and log m, where x = 2ⁿ m and √½ ≤ m < √2. For x that is positive, finite and not subnormal."""
    carry = ("add", bits_of(1.0) - bits_of(sqrt(0.5)))
    n = x.on_bits(carry, ("lshr", 52), ("or", bits_of(2.0**52))) - (2.0**52 + 1023)
    m = x.on_bits(carry, ("and", (1 << 52) - 1), ("add", bits_of(sqrt(0.5))))
    return n, _twice_atanh((m - 1) / (m + 1), 9)


@subroutine
def _usual_log(x: Lanes) -> Lanes:
    """As `_split` requires; and NaN for NaN or ∞."""
    n, rest = _split(x)
    return x.fma(0, n).fma(ln(2), rest)


@subroutine
def log(x: Lanes) -> Lanes:
    return x.code.amended(_usual_log(x), _is_unusual(x), lambda: log2(x) * ln(2))


@subroutine
def log2(x: Lanes) -> Lanes:
    """Exact at powers of 2."""
    subnormal = x < float_info.min
    n, rest = _split(subnormal.where(x * 2.0**54, x))
    usual = rest.fma(1 / ln(2), n - subnormal.where(54, 0))
    return (x > 0).where((x < inf).where(usual, inf), x.equals(0).where(-inf, nan))


@subroutine
def log1p(x: Lanes) -> Lanes:
    rounded = 1 + x
    return log(rounded) + (abs(x) < 0.5).where((x - (rounded - 1)) / rounded, 0)


@subroutine
def expm1(x: Lanes) -> Lanes:
    return (abs(x) < 0.3).where(x * _polynomial(x, [1 / factorial(k + 1) for k in range(12)]), exp(x) - 1)


def softplus(x: Lanes, negated: bool = False) -> Lanes:
    """log(1 + eˣ), or log(1 + e⁻ˣ). These two and the sigmoids share one exponential."""
    small = exp_of_negative(-abs(x))
    ratio = small / (2 + small)
    series = _polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(13)])
    return ratio.fma(series, at_least(-x if negated else x, 0))


def logistic(x: Lanes) -> Lanes:
    small = exp_of_negative(-abs(x))
    return (x < 0).where(small, 1) / (1 + small)


def sigmoid(x: Lanes) -> Lanes:
    """Torch's is 1 / (1 + e⁻ˣ), and so 0 once that overflows."""
    return (x < -ln(float_info.max)).where(0, logistic(x))


def tanh(x: Lanes) -> Lanes:
    drop = expm1(-2 * abs(x))
    return (drop / (2 + drop)).intrinsic("copysign", x)


def logaddexp(x: Lanes, y: Lanes) -> Lanes:
    return maximum(x, y) + softplus(x.equals(y).where(0, -abs(x - y)))


def power(x: Lanes, y: Lanes) -> Lanes:
    if y.literal is not None and 2 * y.literal in range(-16, 17):
        return _small_power(x, y.literal)
    size = abs(x).equals(1).where(y.equals(y).where(1, y), exp(y * log(abs(x))))
    signed = (is_whole(y) & ~is_whole(y * 0.5)).where(size.intrinsic("copysign", x), size)
    value = (y.equals(0) | x.equals(1)).where(1, ((x < 0) & (x > -inf) & ~is_whole(y)).where(nan, signed))
    # Whole powers of whole numbers must be exact, as they may be rounded or compared next.
    return x.code.amended(value, is_whole(x) & is_whole(y) & (abs(x) > 1), lambda: x.intrinsic("pow", y))


def _small_power(x: Lanes, y: float) -> Lanes:
    """By products, for a multiple of ½. Torch takes a bare square root at ±½, and C's `pow` at other halves."""
    if abs(y) == 0.5:
        return x.intrinsic("sqrt") if y > 0 else 1 / x.intrinsic("sqrt")
    if y == -2:
        return 1 / (x * x)
    whole, half = divmod(abs(y), 1)
    if half:
        x = (x.equals(0) | x.equals(-inf)).where(abs(x), x)
    result = x.intrinsic("sqrt") if half else x.code.lift(1)
    if y < 0:  # first, so that nothing overflows on the way to a subnormal result
        x, result = 1 / x, 1 / result
    for _ in range(int(whole)):
        result = result * x
    return result


def _shifted(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """x + n ≥ 8, with the product x (x + 1) ... (x + n - 1) and its derivative. For x ≥ 0."""
    product, slope = x, x.code.lift(1)
    for k in range(1, _SHIFT):
        product, slope = product * (x + k), slope.fma(x + k, product)
    small = x < _SHIFT
    return small.where(x + _SHIFT, x), small.where(product, 1), small.where(slope, 0)


def sine(turn: Lanes) -> Lanes:
    """sin(π turn) / π, for |turn| ≤ ½."""
    return turn * _polynomial(turn * turn, [(-pi * pi) ** k / factorial(2 * k + 1) for k in range(11)])


def _stirling(x: Lanes, log_of_product: Callable[[Lanes], Lanes]) -> Lanes:
    y, product, _ = _shifted(x)
    series = _polynomial(1 / (y * y), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)])
    value = (y - 0.5).fma(_usual_log(y) - 1, (ln(2 * pi) - 1) / 2) + series / y - log_of_product(product)
    return (x.equals(1) | x.equals(2)).where(0, value)


@subroutine
def lgamma(x: Lanes) -> Lanes:
    return x.code.amended(_stirling(x, _usual_log), _is_unusual(x), lambda: _unusual_lgamma(x))


@subroutine
def _unusual_lgamma(x: Lanes) -> Lanes:
    """Below 0, Γ(x) Γ(-x) = -π / (x sin πx)."""
    value = _stirling(abs(x), log)
    reflected = -log(-x) - log(abs(sine(x - x.intrinsic("roundeven")))) - value
    return is_whole(x).where(inf, (x < 0).where(reflected, value))


@subroutine
def _usual_digamma(x: Lanes) -> Lanes:
    """The derivative of Stirling's series."""
    y, product, slope = _shifted(x)
    series = [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))]
    return _usual_log(y) - 0.5 / y - _polynomial(1 / (y * y), series) - slope / product


@subroutine
def digamma(x: Lanes) -> Lanes:
    return x.code.amended(_usual_digamma(x), _is_unusual(x), lambda: _unusual_digamma(x))


@subroutine
def _unusual_digamma(x: Lanes) -> Lanes:
    """Below 0, ψ(x) = ψ(1 - x) - π cot πx."""
    turn = x - x.intrinsic("roundeven")
    reflected = is_whole(x).where(nan, _usual_digamma(1 - x) - pi * sine(0.5 - abs(turn)) / sine(turn))
    return (x < 0).where(reflected, x.equals(inf).where(inf, -1 / x))
