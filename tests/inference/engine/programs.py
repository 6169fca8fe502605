"""Operations on 6 × 6 matrices that between them use every rule of the compiler, and random programs made of them."""

import random
from math import inf, nan

import torch
import torch.nn.functional as F

from pyrometer.inference.engine.schemas import materialised
from pyrometer.inference.engine.tracer import Interceptor

EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, 3.0, -3.0, 0.1, 0.5, -2.5, 49.0, -7.3, 1e-9, 37.0, -40.0, 709.6, -720.0, -744.0]
EDGES += [1e-310, -1e-310, 1e-300, 1e80, -1e19, 1e300, -1e300, inf, -inf, nan]
LARGEST = -1.7e308  # not for sums, which would overflow or not by their order
_random = torch.Generator().manual_seed(0)
TALL = torch.randn(20, 6, dtype=torch.float64, generator=_random)
SPARSE = TALL * (torch.rand(20, 6, generator=_random) < 0.2)
MASK = torch.rand(6, 6, generator=_random) < 0.4
ORDER = torch.tensor([3, 0, 5, 1, 4, 2])
REPEATS = torch.tensor([3, 0, 3, 1, 1, 2])
EYE = torch.eye(6, dtype=torch.float64)

# Gradients bring these in. They have no rule, and anything else that is left to torch has lost its own.
WITHOUT_RULES = {"polygamma", "embedding_dense_backward"}


def position(x):
    """An index in range, whatever x is."""
    return x.detach().long().clamp(0, 5)


def tame(x):
    return torch.where(x.abs() < 10, x, 0.5)


def strided(x, y):
    """Which keeps torch to C's fmod. Its vector one gives NaN where x / y overflows."""
    return torch.stack([x, y], -1).unbind(-1)


def written(x, y):
    x = x.clone()
    x[1:3] = y[2:4]
    x[:, 0] *= 2
    return x


def unary(*names):
    return {name: lambda x, y, name=name: getattr(torch, name)(x) for name in names}


def binary(*names):
    return {name: getattr(torch, name) for name in names}


ELEMENTWISE = {
    **unary(
        "neg", "abs", "sign", "sgn", "reciprocal", "rsqrt", "sqrt", "round", "floor", "ceil", "trunc", "sin", "cos"
    ),
    **unary("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "lgamma", "digamma", "sigmoid", "tanh"),
    **unary("relu", "isnan", "isinf", "isneginf", "isposinf", "logical_not"),
    **binary("add", "sub", "mul", "div", "pow", "logaddexp", "xlogy", "maximum", "minimum"),
    **binary("lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or", "logical_xor", "clamp_min", "clamp_max"),
    **{f"x ** {k}": lambda x, y, k=k: x**k for k in (0, 2, 3, 8, -1, -2, -4, 0.5, -0.5, 1.5, -2.5, 1.3, 11)},
    "remainder": lambda x, y: torch.remainder(*strided(x, y)),
    "fmod": lambda x, y: torch.fmod(*strided(x, y)),
    "2 ** x": lambda x, y: 2**x,
    "a constant half power": lambda x, y: x ** torch.full_like(x, 0.5),
    "rsub": lambda x, y: torch.rsub(x, y, alpha=2),
    "floor_divide": lambda x, y: x.detach() // y.detach(),
    "floored division": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "truncated division": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "one divisor": lambda x, y: x / y[0, 0],
    "one divisor, floored": lambda x, y: (x / y[0, 0]).floor(),
    "addcmul": lambda x, y: torch.addcmul(x, y, y, value=0.5),
    "addcdiv": lambda x, y: torch.addcdiv(x, x, y, value=0.5),
    "lerp": lambda x, y: torch.lerp(x, y, MASK * 0.5 + EYE * 0.25),
    "decimals": lambda x, y: x.round(decimals=1) + y.round(decimals=-1),
    "logit": lambda x, y: x.detach().logit(),  # its gradient is left to torch, whose own kernels differ at the edges
    "clipped logit": lambda x, y: x.detach().logit(1e-3),
    "xlog1py": torch.special.xlog1py,
    "softplus": lambda x, y: F.softplus(x),
    "sharp softplus": lambda x, y: F.softplus(x, 2, 5),
    "logsigmoid": lambda x, y: F.logsigmoid(x),
    "leaky_relu": lambda x, y: F.leaky_relu(x),
    "silu": lambda x, y: F.silu(x),
    "clamp": lambda x, y: x.clamp(-1, 2.5),
    "clamp between": lambda x, y: x.clamp(y, y + 1),
    "where": lambda x, y: torch.where((x > 0) & ~MASK | (y < 0), x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 1, 2),
    "cross entropy": lambda x, y: F.binary_cross_entropy_with_logits(x, MASK.double(), reduction="none"),
    "difference of squares": lambda x, y: (x * x - y * y).sqrt(),
    "long": lambda x, y: 1 / x.long().double(),
    "int": lambda x, y: x.int(),
    "bool": lambda x, y: x.bool() + y.bool(),
    "integers": lambda x, y: (position(x) - 3) ** 3 // (position(y) + 1) + (position(y) - 4) % -3,
}
STRUCTURED = {
    "sum": lambda x, y: x.sum(0) + y,
    "mean": lambda x, y: x.mean(1, keepdim=True).expand(6, 6),
    "prod": lambda x, y: x.detach()[:2].prod(0) * y,
    "amax": lambda x, y: x.amax(0) - y.amin(1, keepdim=True),
    "max": lambda x, y: x.max(0).values + y.min(1, keepdim=True).values,
    "argmax": lambda x, y: x.argmax(0) + 6 * y.argmin(1, keepdim=True) + 36 * x[0].argmax(),
    "any": lambda x, y: x.any(0) ^ (y > -1).all(1, keepdim=True),
    "logsumexp": lambda x, y: torch.stack([x, y]).logsumexp(0),
    "softmax": lambda x, y: torch.stack([x, y], -1).softmax(-1)[..., 0],
    "log_softmax": lambda x, y: torch.stack([x, y], -1).log_softmax(-1)[..., 1],
    "cumsum": lambda x, y: x.cumsum(1),
    "cumprod": lambda x, y: x.detach().cumprod(0),
    "views": lambda x, y: x.T.reshape(4, 9).flip(1).reshape(6, 6),
    "cat": lambda x, y: torch.cat([x[:, 1::2], y.T[:, :3]], 1),
    "pad": lambda x, y: F.pad(x, (1, -1, -2, 2), value=3.0),
    "diagonal": lambda x, y: torch.diag_embed(x.diagonal(1), -1) + y[2],
    "triangles": lambda x, y: x.tril(-1) + y.triu(),
    "written": written,
    "index": lambda x, y: x[REPEATS - 2][:, ORDER],
    "computed index": lambda x, y: x[position(y) - 6, ORDER],
    "index_select": lambda x, y: x.index_select(1, position(y[0])),
    "embedding": lambda x, y: F.embedding(position(y[0]), x),
    "gather": lambda x, y: x.gather(0, position(y)),
    "index_put": lambda x, y: x.index_put([ORDER[:2]], y[:2]),
    "index_add": lambda x, y: x.index_add(0, position(y[0]), y),
    "scatter": lambda x, y: x.scatter(1, position(y[:, :1]), y[:, 1:2]),
    "scatter_add": lambda x, y: x.scatter_add(0, position(x), y),
    "mm": lambda x, y: x @ y,
    "tall mm": lambda x, y: (TALL @ x)[7:13],
    "mostly zeros": lambda x, y: (SPARSE @ x)[7:13],
    "mv": lambda x, y: (x @ y[0] + x[1] @ y[2]).expand(6, 6),
    "bmm": lambda x, y: (x.reshape(2, 6, 3) @ y.reshape(2, 3, 6))[1],
    "addmm": lambda x, y: torch.addmm(y, x, TALL[:6], beta=0.5, alpha=2) + torch.addmv(x[0], TALL[6:12], y[1]),
    "baddbmm": lambda x, y: torch.baddbmm(y[None], x[None], TALL[None, :6])[0],
    "cholesky": lambda x, y: torch.linalg.cholesky(tame(x) @ tame(x).T + EYE),
    "inverse": lambda x, y: torch.cholesky_inverse((tame(x) + 11 * EYE).tril()),
    "windows": lambda x, y: x.flatten().unfold(0, 6, 2)[:6] * y,
    "solve": lambda x, y: torch.linalg.solve_triangular(tame(x) + 11 * EYE, tame(y), upper=True),
}
OPERATIONS = ELEMENTWISE | STRUCTURED


def with_gradient(operation):
    """A function of two stacked matrices."""

    def fn(pair):
        pair = pair.detach().requires_grad_()
        value = operation(*pair.unbind()).double()
        if not value.requires_grad:
            return {"result": value}
        # They depend on the input, or a linear operation's gradient would be a constant, and never compiled.
        weights = torch.linspace(0.3, 2, 36, dtype=torch.float64).reshape(6, 6) + (pair[1] > 0)
        return {"result": value.detach(), "gradient": torch.autograd.grad(value, pair, weights)[0]}

    return fn


def random_program(seed):
    """Its steps, each an operation's name and its operands' places, and the function that they make."""
    choose = random.Random(seed)
    steps = [
        (choose.choice(list(choose.choice([ELEMENTWISE, STRUCTURED]))), -1, choose.randrange(2 + n))
        for n in range(choose.randint(2, 6))
    ]

    def program(*values):
        for name, first, second in steps:
            values = (*values, OPERATIONS[name](values[first], values[second]).double())
        return values[-1]

    return steps, program


def extreme_points(seed):
    """Eight pairs of matrices, with more and more edge values among ordinary ones."""
    generator = torch.Generator().manual_seed(seed)
    ordinary = 2 * torch.randn(8, 2, 6, 6, dtype=torch.float64, generator=generator)
    edges = torch.tensor(EDGES, dtype=torch.float64)[torch.randint(len(EDGES), ordinary.shape, generator=generator)]
    share = torch.tensor([0, 0.02, 0.02, 0.05, 0.1, 0.2, 0.5, 1])[:, None, None, None]
    return torch.where(torch.rand(ordinary.shape, generator=generator) < share, edges, ordinary)


class Rounding(Interceptor):
    """Moves each inexact result in its last digits. What changes much under this has no one right value."""

    INEXACT = ("exp", "log", "pow", "gamma", "sigmoid", "tanh", "soft", "silu", "sin", "cos", "div", "lerp", "entropy")
    SUMS = ("sum", "mean", "mm", "mv", "dot", "_add", "index_put", "linalg", "prod", "addc", "rsqrt")

    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, args = op.overloadpacket.__name__, materialised(op, args)
        if any(part in name for part in self.SUMS) and not op._schema.is_mutable:  # their terms, which may cancel
            args = [self.moved(arg) for arg in args]
        result = op(*args, **kwargs or {})
        if name == "_log_softmax":  # the logarithm of a rounded sum
            return result + (self.moved(torch.ones_like(result)) - 1)
        if not any(part in name for part in self.INEXACT) or op.is_view:
            return result
        return tuple(map(self.moved, result)) if isinstance(result, tuple) else self.moved(result)

    def moved(self, x):
        if not isinstance(x, torch.Tensor) or not x.is_floating_point():
            return x
        return x * (1 + 1e-13 * torch.randn(x.shape, dtype=x.dtype, generator=self.generator))
