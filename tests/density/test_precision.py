"""Probabilities near 0 and 1, and numbers of any size: right, or not ok with the site named."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import factor, sample
from scipy import stats

import pyrometer as pmr
from tests import zoo

ZERO, BILLION = torch.tensor(0.0), torch.tensor(1e9)
GRID = np.linspace(-30, 60, 20_001)


def on_grid(log_density):
    weights = np.exp(log_density - log_density.max())
    mean = np.average(GRID, weights=weights)
    return mean, np.average((GRID - mean) ** 2, weights=weights) ** 0.5


def rare():
    sample("k", dist.Binomial(BILLION, sample("mu", dist.Beta(1.0, 1.0))), obs=torch.tensor(20.0))


def nearly_certain():
    chance = sample("chance", dist.Beta(1.0, 1.0))
    pyro.deterministic("mu", 1 - chance)
    sample("k", dist.Binomial(BILLION.double(), chance), obs=BILLION.double() - 20)


def long_waits():
    sample("k", dist.Geometric(sample("mu", dist.Beta(1.0, 1.0))), obs=BILLION * torch.arange(1, 4))


def censored():
    factor("beyond", torch.log(1 - dist.Normal(sample("mu", dist.Normal(0.0, 1.0)), 1.0).cdf(torch.tensor(20.0))))


def between():
    normal = dist.Normal(sample("mu", dist.Normal(0.0, 1.0)), 1.0)
    factor("between", torch.log(normal.cdf(torch.tensor(70.0)) - normal.cdf(torch.tensor(20.0))))


def probit():
    sample("y", dist.Bernoulli(dist.Normal(20.0, 1.0).cdf(sample("mu", dist.Normal(0.0, 1.0)))), obs=ZERO + 1)


def truncated():
    normal = dist.Normal(sample("mu", dist.Normal(0.0, 10.0)), 1.0)
    sample("y", normal, obs=torch.full((60,), 0.14))
    factor("kept", -60 * (1 - normal.cdf(ZERO)).log())


def survived():
    factor("survival", torch.log1p(-dist.Exponential(sample("mu", dist.Gamma(50.0, 1.0))).cdf(torch.tensor(100.0))))


def written_out(link):
    return lambda: sample("y", dist.Bernoulli(link(sample("mu", dist.Normal(45.0, 1.0)))), obs=ZERO)


def zero_log_zero():
    chances = sample("mu", dist.Beta(1.0, 1.0)) * torch.tensor([0.0, 1.0])
    factor("counts", torch.tensor([0.0, 2.0]) * chances.log())


def no_exposure():
    counts = torch.tensor([0.0, 1.0, 2.0])
    sample("y", dist.Poisson(sample("mu", dist.Gamma(1.0, 1.0)) * counts), obs=counts)


def unused_branch():
    mu = sample("mu", dist.Normal(0.0, 1.0))
    factor("nothing", torch.where(mu > 0, mu.sqrt() ** 2 - mu, 0))


def enormous():
    sample("y", dist.Normal(sample("mu", dist.Normal(0.0, 1e21)), 1e20), obs=torch.full((99,), 3e20))


BEYOND_20 = on_grid(stats.norm.logpdf(GRID) + stats.norm.logsf(20, GRID))


@pytest.mark.parametrize(
    ("model", "moments"),
    [
        (rare, (2.1e-8, 21**0.5 * 1e-9)),
        (nearly_certain, (2.1e-8, 21**0.5 * 1e-9)),
        (long_waits, (4 / 6e9, 2 / 6e9)),
        (censored, BEYOND_20),
        (between, BEYOND_20),
        (probit, BEYOND_20),
        (truncated, on_grid(-(GRID**2) / 200 + 60 * (stats.norm.logpdf(0.14, GRID) - stats.norm.logsf(0, GRID)))),
        (survived, (50 / 101, 50**0.5 / 101)),
        (written_out(torch.sigmoid), (44, 1)),
        (written_out(lambda x: 1 / (1 + (-x).exp())), (44, 1)),
        (written_out(lambda x: x.exp() / (1 + x.exp())), (44, 1)),
        (written_out(lambda x: torch.where(x > 0, x.sigmoid(), 0.5)), (44, 1)),
        (written_out(lambda x: torch.stack([x, 0 * x]).softmax(0)[0]), (44, 1)),
        (zero_log_zero, (0.75, (3 / 80) ** 0.5)),
        (no_exposure, (1, 0.5)),
        (unused_branch, (0, 1)),
        (enormous, (3e20, 1e19)),
    ],
)
def test_it_is_right(model, moments):
    known = zoo.Known(pmr.Problem(model), {"mu": moments})
    fit = pmr.fit(known.problem, "nuts")
    assert (fit.tier, fit.diagnostics.problems) == ("compiled", ())
    known.assert_matched_by(fit)


def test_the_plain_tier_is_as_precise():
    fit = pmr.fit(pmr.Problem(rare), pmr.NUTS(draws=150, warmup=60), engine="plain")
    assert fit.draws["mu"].mean() == pytest.approx(2.1e-8, rel=0.05)


def test_what_the_model_computes_from_its_data_alone_stays_in_its_dtype():
    def model(dose):
        sample("y", dist.Normal(sample("mu", dist.Normal(0.0, 100.0)) * (dose == 0.1), 0.1), obs=10 * dose)

    assert pmr.fit(pmr.Problem(model, torch.tensor([0.1, 0.0]))).draws["mu"].mean() == pytest.approx(1, abs=0.02)


def test_a_probability_that_rounds_to_one_out_of_sight_is_not_ok():
    def model():
        factor("beyond", (torch.ones(()) - dist.Normal(sample("mu", dist.Normal(0.0, 1.0)), 1.0).cdf(ZERO + 12)).log())

    [cause, *_] = pmr.fit(pmr.Problem(model)).diagnostics.problems
    assert cause.code == "density_undefined"
    assert "'beyond'" in cause


def test_a_probability_whose_tail_cannot_be_followed_is_not_ok():
    fit = pmr.fit(pmr.Problem(written_out(lambda x: x.sigmoid().square().sqrt())))
    assert any(each.code == "precision" and "'y'" in each for each in fit.diagnostics.problems)


def test_heights_that_rounding_makes_up_do_not_draw_the_search():
    """At a concentration of 1e20 a Beta's log density is noise, millions of nats high."""

    def model(events):
        mean, kappa = sample("mean", dist.Uniform(0.0, 1e-6)), sample("kappa", dist.Pareto(1e8, 1.5))
        with pyro.plate("plants", 3):
            sample("k", dist.Binomial(BILLION, sample("rate", dist.Beta(mean * kappa, (1 - mean) * kappa))), obs=events)

    for seed in range(3):
        fit = pmr.fit(pmr.Problem(model, torch.tensor([40.0, 55, 70])), "nuts", seed=seed)
        assert fit.diagnostics.ok
        assert fit.draws["rate"].mean() == pytest.approx(5.5e-8, rel=0.05)


@pytest.mark.parametrize("method", ["nuts", "full_rank"])
@pytest.mark.parametrize("prior", [dist.HalfCauchy(10.0), dist.LogNormal(0.0, 10.0)], ids=["cauchy", "lognormal"])
@pytest.mark.parametrize(
    "family",
    [lambda size: dist.GammaPoisson(size, size / 60), lambda size: dist.BetaBinomial(0.3 * size, 0.7 * size, 200)],
    ids=["negative binomial", "beta-binomial"],
)
def test_a_dispersion_so_large_that_the_counts_vanish_in_it_is_no_mode(family, prior, method):
    """From 1e17 on, adding a count to it changes nothing, and what is left of the likelihood is smooth and high."""
    counts, logs = torch.linspace(10, 120, 40).round().double(), torch.linspace(-3, 8, 2000).double()
    weights = family(logs.exp()[:, None]).log_prob(counts).sum(1) + prior.log_prob(logs.exp()) + logs

    def model():
        sample("y", family(sample("size", prior)).expand([40]).to_event(1), obs=counts)

    fit = pmr.fit(pmr.Problem(model), method, seed=1)
    assert fit.diagnostics.ok and fit.tier == "compiled"
    assert np.log(fit.draws["size"]).mean() == pytest.approx(float(weights.softmax(0) @ logs), abs=0.03)
