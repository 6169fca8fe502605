"""Funnels, long series and many latents: refined steps, strides, the metric's rank and where chains start."""

from math import inf

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyrometer as pmr
from benchmarks.generated import generated
from pyrometer.guides.whitening import Whitening
from pyrometer.inference.mcmc import nuts
from pyrometer.inference.mcmc.kernel import Run
from pyrometer.inference.mcmc.metric import economical, refitted, widest
from pyrometer.inference.method import Context
from pyrometer.inference.target.density import Target, space_of
from pyrometer.inference.target.search import find_modes


def funnel(size=2):
    """Written so that no centring can straighten it."""
    v = pyro.sample("v", dist.Normal(0.0, 2.0))
    x = pyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (size,)))
    pyro.factor("neck", dist.Normal(0.0, (v / 2).exp()).log_prob(x).sum())


@pytest.mark.parametrize(
    ("refining", "step", "stride", "engine", "count"),
    [
        (True, 1.5, 0, "auto", 80_000),
        (True, 0.4, 1.6, "auto", 40_000),
        (False, 0.2, 0.8, "auto", 40_000),
        (True, 1.5, 0, "traced", 2000),
    ],
    ids=["refined", "refined strides", "strides", "as Python"],
)
def test_a_transition_leaves_a_funnel_as_it_is(refining, step, stride, engine, count, monkeypatch):
    monkeypatch.setattr(nuts, "_STRIDE", stride)
    context = Context(engine=engine)
    with context.isolated():
        target = Target(space_of(pmr.Problem(funnel), context), context)
        target.starts(8)
        z = torch.randn(count, 3, dtype=torch.float64)
        exact = torch.cat([2 * z[:, :1], z[:, 1:] * z[:, :1].exp()], 1)
        chains = nuts.NutsChains(pmr.NUTS(warmup=0, max_depth=5 if engine == "auto" else 1), target, target(exact[:8]))
        chains.state, chains.count, chains.refining = target(exact), count, refining
        chains.step_size, chains.metric = torch.full_like(z[:, 0], step), Whitening.of(torch.eye(3).double())
        run = Run.joined(list(chains.blocks(6)))
    assert chains.stride == (4 if stride else 1)
    assert (run.field("refinements").mean() > 1) == refining
    last = run.field("position")[:, -1]
    assert (last[:, 0] != exact[:, 0]).double().mean() > 0.9
    for standard in (last[:, 0] / 2, last[:, 1] / (last[:, 0] / 2).exp()):
        assert stats.kstest(standard, "norm").pvalue > 1e-3


def test_a_funnels_neck_is_reached_with_no_divergence():
    fit = pmr.fit(pmr.Problem(funnel, 5), "nuts")
    v, error = fit.draws["v"], 2 / fit.diagnostics.figures["ess_bulk"] ** 0.5
    assert fit.diagnostics.figures["divergences"] == 0
    assert abs(v.mean()) < 4 * error
    assert abs(v.std() - 2) < 4 * error
    assert np.mean(v < -4) == pytest.approx(stats.norm.cdf(-2), rel=0.5)


def gaussian(size, stretches, count=400):
    """Draws and gradients of a Gaussian that has these sds along random directions, and 1 along the rest."""
    torch.manual_seed(0)
    basis = torch.linalg.qr(torch.randn(size, len(stretches), dtype=torch.float64)).Q
    truth = Whitening(torch.logspace(-2, 2, size).double(), basis, torch.tensor(stretches).double())
    u = torch.randn(count, size, dtype=torch.float64)
    return truth, truth.forward(u), -(u + (u @ basis * (1 / truth.stretch - 1)) @ basis.T) / truth.factor


def test_a_low_rank_metric_takes_the_directions_that_are_there_and_none_from_noise():
    start = Whitening.of(torch.ones(2000, dtype=torch.float64))
    assert not len(refitted(start, *gaussian(2000, [])[1:], work=1e5).stretch)
    _, positions, gradients = gaussian(2000, [40.0, 0.02, 0.05])
    metric = refitted(start, positions, gradients, work=1e5)
    assert len(metric.stretch) == 8
    assert widest(metric, positions) < 8
    assert torch.linalg.matrix_norm(metric.transposed(gradients), 2) / 20 < 8


def test_the_widest_direction_is_not_made_up_by_noise():
    truth, positions, _ = gaussian(3000, [10.0])
    assert widest(Whitening.of(truth.factor), positions) == pytest.approx(10, rel=0.25)
    assert widest(truth, positions) < 1.2


@pytest.mark.parametrize(("stretches", "work", "rank"), [([], 1e3, 0), ([9.0, 0.1], 1e3, 8), ([9.0], inf, None)])
def test_a_dense_metric_is_kept_only_where_it_pays(stretches, work, rank):
    truth = gaussian(200, stretches)[0]
    metric = economical(Whitening.of(truth.forward(torch.eye(200).double()).T), work)
    assert (None if metric.dense else len(metric.stretch)) == rank
    assert economical(Whitening.of(torch.randn(200, 200).double()), 1e3).dense


def test_a_long_series_does_not_start_where_its_noise_is_nothing():
    def model(y):
        drift, noise = (pyro.sample(name, dist.HalfNormal(1.0)) for name in ("drift", "noise"))
        steps = pyro.sample("steps", dist.Normal(0.0, 1.0).expand(y.shape).to_event(1))
        pyro.sample("y", dist.Normal(drift * steps.cumsum(-1), noise).to_event(1), obs=y)

    context = Context()
    with context.isolated():
        problem = pmr.Problem(model, 0.2 * torch.randn(250).cumsum(0) + 0.6 * torch.randn(250))
        target = Target(space_of(problem, context), context)
        target.starts(8)
        noise = target.sites(find_modes(target)[0].loc[None, None])["noise"]
    assert noise.item() == pytest.approx(0.6, rel=0.25)


def test_a_few_divergences_do_not_cut_a_heavy_tail_off():
    case = generated(8027)
    draws = pmr.fit(pmr.Problem(case.model, *case.arguments), pmr.NUTS(chains=8), seed=8027).draws
    assert np.quantile(draws["spread"], 0.84) == pytest.approx(case.truth["spread"][0].quantiles[2], rel=0.2)
    assert draws["spread"].max() > 1000
