"""Every rule of the compiler, and the traced tier, against torch itself: values and gradients."""

import pytest
import torch
import torch.nn.functional as F

from pyrometer.inference.engine import Batched

generator = torch.Generator().manual_seed(0)
TALL = torch.randn(50, 12, dtype=torch.float64, generator=generator)
SPARSE = TALL * (torch.rand(50, 12, generator=generator) < 0.08)
INDEX = torch.tensor([3, 0, -1, 3, 7])
ROWS = torch.tensor([[2, 0], [1, 1]])
MASK = torch.arange(12) % 3 == 0


def grid(x):
    return x.reshape(3, 4)


def covariance(x):
    return grid(x) @ grid(x).T + torch.eye(3)


def wide(x, size):
    return (TALL[:size] * x.sin().square()) @ TALL[:size].T / 20 + torch.eye(size)


def filled_in_a_loop(x):
    series = torch.zeros(12, dtype=x.dtype)
    series[0] = x[0]
    for t in range(1, 12):
        series[t] = 0.5 * series[t - 1].clone() + x[t] ** 2
    return series


def changed_in_place(x):
    y = x.clone()
    before = y + 1
    y[2:5] *= 2
    y[MASK] = 0.5
    y[y > 1] = 1.0
    y.view(3, 4).t()[1] += x[:3]
    return y.add_(before).clamp_(min=-1)


def constant_changed_after_use(x):
    scratch = torch.ones(12, dtype=x.dtype)
    first = x + scratch
    scratch += 2
    return first * (x + scratch)


COMPILED = {
    "arithmetic": lambda x: (1 - x) * x / (2 + x.abs()) - x.square() + torch.addcmul(x, x, x, value=3),
    "rounding": lambda x: x * (x.floor() + x.ceil() + x.round() + x.sign() + x.long() + x.detach() // 0.3) + x % 0.7,
    "exp and log": lambda x: torch.cat([(40 * x).exp().log(), x.expm1(), (x / 1e6).expm1(), x.abs().log1p()]),
    "powers": lambda x: torch.cat([x**3, x**-2, x.abs() ** 0.5, x.abs() ** 1.7, x.abs() ** x, 2**x, x**11]),
    "gamma": lambda x: torch.cat([(3 * x).exp().lgamma(), x.abs().lgamma()]),
    "links": lambda x: torch.cat([(9 * x).sigmoid(), x.tanh(), F.softplus(15 * x), F.logsigmoid(20 * x)]),
    "activations": lambda x: x.relu() + F.leaky_relu(x) + F.silu(x) + x.sin() * x.cos(),
    "pairs": lambda x: torch.logaddexp(x, x.flip(0)) + torch.xlogy(MASK * x, x.abs()) + x.maximum(-x / 2),
    "cross entropy": lambda x: F.binary_cross_entropy_with_logits(9 * x, MASK.double(), reduction="none"),
    "logic": lambda x: torch.where((x > 0) & ~MASK | (x < -1), x, -x).masked_fill(x > 1, 2).clamp(-0.5, 1.5),
    "any and all": lambda x: x[:3] * (grid(x) > 1).any(1) + x[3:6] * (grid(x) > -1).all(1),
    "sums": lambda x: torch.cat([grid(x).sum(0), grid(x).mean(1), x.sum()[None], grid(x).T.amax(1)]),
    "extremes": lambda x: grid(x).max(0).values + grid(x).min(-2).values * grid(x).argmax(0) + x.max(),
    "softmax": lambda x: grid(x).softmax(0) + grid(x).log_softmax(1) + grid(x).logsumexp(1, keepdim=True),
    "scans": lambda x: grid(x).cumsum(0) + grid(x).cumprod(1),
    "broadcasts": lambda x: (x[0].expand(40, 12).exp() * TALL[:40] / x[1]).reshape(-1)[5:100:3],
    "views": lambda x: (grid(x).T * 2).reshape(2, 6).T[1:, 0] + grid(x).exp().diagonal().sum(),
    "joins": lambda x: torch.cat([torch.stack([x[:4], x[8:]], 1), grid(x).T], 1),
    "padding": lambda x: F.pad(grid(x), (1, 2, 0, 1), value=3.0).tril() + torch.diag_embed(x[:7])[:4].triu(),
    "index": lambda x: torch.cat([x[INDEX], x[MASK], grid(x)[ROWS].flatten(), grid(x)[:, ROWS].flatten()]),
    "two indices": lambda x: x.reshape(3, 2, 2)[ROWS, :, ROWS % 2] * grid(x)[ROWS, ROWS[0]],
    "gather": lambda x: grid(x).gather(1, ROWS).sum() * x.index_select(0, INDEX.abs()),
    "computed index": lambda x: x[(x[:5] * 3).long().clamp(-12, 11)] * TALL[grid(x).argmax(1), 0].sum(),
    "scatter": lambda x: x.index_add(0, INDEX.abs(), x[:5]).scatter(0, INDEX[:2], x[5:7]).index_put([INDEX[:3]], x[0]),
    "products": lambda x: torch.cat([TALL @ x, x @ TALL.T, (x @ x)[None], (grid(x) @ grid(x).T).flatten()]),
    "layers": lambda x: F.linear(F.linear(TALL[:, :4], grid(x), x[:3]).tanh(), grid(x).T),
    "stacked products": lambda x: TALL.reshape(2, 100, 3) @ x.reshape(2, 3, 2),
    "sparse products": lambda x: SPARSE @ x + (SPARSE.to_sparse() @ x[:, None])[:, 0],
    "cholesky": lambda x: torch.linalg.cholesky(torch.stack([covariance(x), covariance(x.cos())])),
    "tiled cholesky": lambda x: torch.linalg.cholesky(torch.stack([wide(x, 23), wide(x.cos(), 23)])),
    "tiled solves": lambda x: (
        torch.linalg.solve_triangular(wide(x, 24), TALL[:24, :1] * x[0], upper=True)
        + torch.linalg.solve_triangular(wide(x, 24), wide(x.sin(), 24)[:, :17], upper=False, unitriangular=True).tanh()
    ),
    "inverses": lambda x: sum(
        torch.cholesky_inverse(wide(x, size).triu() if upper else wide(x, size).tril(), upper).sin().sum()
        for size, upper in [(1, False), (5, True), (24, False), (26, True)]
    ),
    "windows": lambda x: x.unfold(0, 5, 1).square().sum(1) + grid(x).unfold(1, 2, 2).exp().sum(),
    "solves": lambda x: (
        torch.linalg.solve_triangular(covariance(x), grid(x), upper=False)
        + torch.linalg.solve_triangular(covariance(x), grid(x).T, upper=True, left=False).T
    ),
    "loop": filled_in_a_loop,
    "in place": changed_in_place,
    "constant changed": constant_changed_after_use,
    "scalar index": lambda x: grid(x)[x[:3].argmax()] + grid(x)[..., x[:4].argmin()].sum(),
    "one entry": lambda x: x[:1].exp()[torch.zeros(9, dtype=torch.long)] * x[:9],
    "gamma's poles": lambda x: x * (-(3 * x).detach().floor().lgamma()).exp(),
    "empty": lambda x: torch.cat([x[:0].exp(), x]) + x[:0].sum(),
}
PARTLY_TORCH = {
    "special": lambda x: x.erf() * x.atan() + torch.special.i0e(x) + x.abs().digamma(),
    "small integers": lambda x: x * (3 * x).long().to(torch.uint8),
    "ranks": lambda x: x[x.argsort()] * grid(x).argmax() + x[torch.searchsorted(TALL[0].sort().values[1:], x)],
    "sort": lambda x: x.sort().values * x.roll(2),
    "linear algebra": lambda x: torch.linalg.solve(covariance(x), x[:3]) * torch.logdet(covariance(x)),
    "spread": lambda x: x.std() + x.norm() + x.repeat(2),
}
LEFT_IN_GRADIENT = {}


def with_gradient(operation):
    def fn(x):
        x = x.detach().requires_grad_()
        value = operation(x)
        weights = torch.linspace(-1, 2, value.numel(), dtype=x.dtype).reshape(value.shape)
        return {"result": value, "gradient": torch.autograd.grad((value * weights).sum(), x)[0]}

    return fn


@pytest.mark.parametrize(("engine", "tier"), [("auto", "compiled"), ("traced", "traced")])
@pytest.mark.parametrize("name", COMPILED | PARTLY_TORCH)
def test_operation_matches_torch(name, engine, tier):
    fn = with_gradient((COMPILED | PARTLY_TORCH)[name])
    first, later = torch.randn(19, 12, dtype=torch.float64, generator=generator.manual_seed(1)).split([8, 11])
    batched = Batched(fn, engine)
    batched(first)
    assert (batched.tier, engine == "auto" and batched.reason) in [(tier, ""), (tier, False)]
    if engine == "auto":
        left = set(batched._program.ir_module.left_to_torch)
        assert left == LEFT_IN_GRADIENT.get(name, set()) if name in COMPILED else left
    got = batched(later).unpack()
    for chain, x in enumerate(later):
        for field, wanted in fn(x).items():
            torch.testing.assert_close(got[field][chain], wanted.detach(), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(
    "fn", [torch.exp, torch.log, torch.log1p, torch.expm1, torch.sigmoid, torch.tanh, F.softplus, lambda x: x**1.3]
)
def test_special_functions_keep_their_limits(fn):
    x = torch.tensor([[-torch.inf, -800, -1, -1e-300, 0, 1e-300, 1e-9, 1, 700, 800, 1e300, torch.inf, torch.nan]])
    x = x.double()[:, 1:] if fn.__name__ == "<lambda>" else x.double()
    x = x.where(x != -torch.inf, -1e300) if fn.__name__ == "<lambda>" else x
    batched = Batched(fn)
    torch.testing.assert_close(batched(x).value, fn(x), rtol=1e-12, atol=1e-300, equal_nan=True)
    assert batched.tier == "compiled"


@pytest.mark.parametrize(
    "escape",
    [
        lambda flag: torch.tensor([[flag, 0.0]]),
        lambda flag: torch.tensor(data=[flag]),
        lambda flag: flag.new_tensor([flag]),
        lambda flag: torch.asarray([flag]),
        lambda flag: torch.DoubleTensor([flag]),
    ],
)
def test_a_value_that_escapes_is_caught_even_where_the_probes_agree(escape):
    batched = Batched(lambda x: x + escape((x[0] > 5).double()).sum())
    batched(torch.rand(8, 2))
    assert batched(torch.full((8, 2), 9.0)).value.unique().tolist() == [10]


def test_whole_powers_and_their_logarithms_are_exact():
    def fn(k):
        return torch.cat(
            [2**k, 10**k, k.exp2(), (2**k).log2(), (10**k).log10(), (49 * k.expand(4, -1) / k[-1]).floor()[0]]
        )

    k, batched = torch.tensor([[*range(14), 49.0]], dtype=torch.float64), Batched(fn)
    assert batched(k).value[0].tolist() == fn(k[0]).tolist()
    assert batched.tier == "compiled"


def test_symbolic_zeros_in_a_gradient_are_traced():
    fn = with_gradient(lambda x: torch.addmm(x[:3], covariance(x), covariance(x), beta=0.5).sgn() + x[0] ** 2)
    x = torch.randn(3, 12, dtype=torch.float64, generator=generator.manual_seed(1))
    torch.testing.assert_close(Batched(fn)(x).gradient[0], fn(x[0])["gradient"])
