"""On a heavy model, the particles share out a batch's rows."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrometer as pmr
from pyrometer.inference.svi import elbo

X = torch.randn(2048, 3, generator=torch.Generator().manual_seed(0))
Y = X @ torch.tensor([1.0, -2.0, 0.5]) + torch.randn(2048, generator=torch.Generator().manual_seed(1))


def regression(written_in):
    w = pyro.sample("w", dist.Normal(0.0, 10.0).expand([3]).to_event(1))
    with pyro.plate("rows", len(Y), subsample_size=256) as rows:
        mean = X[rows] @ w
        if written_in == "shape" and len(rows) < len(Y):
            mean = mean + torch.zeros(256)
        assert written_in != "assertion" or len(rows) >= 256
        if written_in == "scale":
            pyro.factor("constant", torch.full([len(rows)], -1e6 / min(len(rows), 256)))
        pyro.sample("y", dist.Normal(mean, 1.0), obs=Y[rows])


@pytest.mark.parametrize(("written_in", "shares"), [("", 8), ("shape", 1), ("assertion", 1), ("scale", 1)])
def test_the_fit_is_right_with_shared_rows_or_keeps_whole_batches(written_in, shares, monkeypatch):
    monkeypatch.setattr(elbo, "_HEAVY", 0)
    fit = pmr.fit(pmr.Problem(regression, written_in), "full_rank")
    covariance = torch.linalg.inv(X.T @ X + torch.eye(3) / 100)
    sd, draws = covariance.diagonal().sqrt().numpy(), fit.draws["w"][0]
    assert (fit.posterior.objective.shares, fit.tier) == (shares, "compiled")
    assert abs((draws.mean(0) - (covariance @ X.T @ Y).numpy()) / sd).max() < 0.15
    assert abs(draws.std(0) / sd - 1).max() < 0.1
