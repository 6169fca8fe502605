"""A Gaussian likelihood's rows fold away, and the density and its gradient stay what they were."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrometer as pmr
from pyrometer.inference.method import Context
from pyrometer.inference.target.density import Target, space_of

ROWS = 3000
random = torch.Generator().manual_seed(0)
X = torch.randn(ROWS, 4, dtype=torch.float64, generator=random)
Y = X.sum(1) + torch.randn(ROWS, dtype=torch.float64, generator=random)
GROUP = torch.randint(6, (ROWS,), generator=random)

FOLDING = {
    "matrix": lambda w, a, s: dist.Normal(a[0] + X @ w, s),
    "transposed": lambda w, a, s: dist.Normal(w @ X.T - 2, s),
    "column by column": lambda w, a, s: dist.Normal(a[0] + w[0] * X[:, 0] - X[:, 1] * w[1] / 3, s),
    "linear layer": lambda w, a, s: dist.Normal(torch.nn.functional.linear(X, w[None], a[:1])[:, 0], s),
    "groups": lambda w, a, s: dist.Normal(X @ w + s * a[GROUP] + w.exp()[GROUP % 4 - 4], s),
    "selected groups": lambda w, a, s: dist.Normal(a.index_select(0, GROUP), 2.0),
    "only a mean": lambda w, a, s: dist.Normal(a[0], s),
    "collinear": lambda w, a, s: dist.Normal(X @ w + X[:, 0] * a[0], s),
}
OTHERS = {
    "heavy tails": lambda w, a, s: dist.StudentT(4.0, X @ w, s),
    "a link": lambda w, a, s: dist.Normal((X @ w).tanh(), s),
    "a scale for each row": lambda w, a, s: dist.Normal(X @ w, s * X[:, 0].exp()),
    "a scale for each group": lambda w, a, s: dist.Normal(X @ w, a.exp()[GROUP]),
    "slopes by group": lambda w, a, s: dist.Normal(a[GROUP] * X[:, 0], s),
    "a square": lambda w, a, s: dist.Normal((X @ w) ** 2, s),
    "one row read apart": lambda w, a, s: dist.Normal((mean := X @ w) - mean[0], s),
    "some rows read apart": lambda w, a, s: dist.Normal((mean := X @ w) - X @ mean[:4], s),
    "reversed": lambda w, a, s: dist.Normal((X @ w).flip(0), s),
    "masked": lambda w, a, s: dist.Normal(X @ w, s).mask(GROUP > 0),
}


def evaluated(likelihood, y, engine, at=None):
    def model(y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([4]).to_event(1))
        a = pyro.sample("a", dist.Normal(0.0, 1.0).expand([6]).to_event(1))
        s = pyro.sample("s", dist.HalfNormal(1.0))
        with pyro.plate("rows", ROWS):
            pyro.sample("y", likelihood(w, a, s), obs=y)

    context = Context(engine=engine)
    with context.isolated():
        target = Target(space_of(pmr.Problem(model, y), context), context)
        anywhere = target(torch.randn(8, 11, dtype=torch.float64))
        return target, anywhere if at is None else target(at.expand(8, -1))


@pytest.mark.parametrize("name", FOLDING | OTHERS)
def test_rows_fold_only_where_nothing_changes(name):
    (target, got), (_, wanted) = (evaluated((FOLDING | OTHERS)[name], Y, engine) for engine in ("auto", "plain"))
    torch.testing.assert_close(got.flat, wanted.flat, rtol=1e-9, atol=1e-7)
    assert target.evaluate.tier == "compiled"
    assert (target.work < ROWS) == (name in FOLDING)


def test_a_column_far_from_zero_keeps_its_precision():
    """Through XᵀX, residuals of 1 beside values of 1e9 would be lost altogether."""
    seconds = 1.7e9 + 100 * X[:, 0]
    at = torch.zeros(11, dtype=torch.float64).index_fill(0, torch.tensor(0), 1)
    (target, got), (_, wanted) = (
        evaluated(lambda w, a, s: dist.Normal(a[0] + w[0] * seconds, s), seconds + X[:, 1], engine, at)
        for engine in ("auto", "plain")
    )
    assert target.work < ROWS
    torch.testing.assert_close(got.log_density, wanted.log_density, rtol=0, atol=0.01)
