"""Every sampler against exact posteriors, and what is particular to each."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrometer as pmr
from pyrometer.diagnostics.convergence import mixing
from pyrometer.inference.mcmc.nuts import NutsChains
from tests import zoo

SAMPLERS = {
    "nuts": pmr.NUTS(),
    "metropolis": pmr.Metropolis(),
    "gibbs": pmr.Gibbs(),
    "sgld": pmr.SGLD(),
    "mala": pmr.SGLD(adjusted=True),
}
KNOWN = {
    "raw": zoo.raw_regression,
    "constrained": zoo.constrained,
    "classes": zoo.independent_classes,
    "nested": zoo.nested_uniforms,
    "funnel": zoo.centred_schools,
}


@pytest.mark.parametrize("known", KNOWN)
@pytest.mark.parametrize("name", SAMPLERS)
def test_mean_and_spread_are_exact(name, known):
    known = KNOWN[known]()
    fit = pmr.fit(known.problem, SAMPLERS[name])
    assert fit.diagnostics.problems == ()
    known.assert_matched_by(fit)
    summary = fit.summary()
    assert summary.r_hat.max() <= 1.01
    assert summary[["ess_bulk", "ess_tail"]].min().min() >= 1000


@pytest.mark.parametrize("name", SAMPLERS)
def test_seeds_repeat_and_chains_differ(name):
    method = type(SAMPLERS[name])(chains=3, draws=20, warmup=30, thin=2)
    first, again, other = (pmr.fit(zoo.mild_regression().problem, method, seed=s).draws["beta"] for s in (1, 1, 2))
    assert first.shape == (3, 20, 3)
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)
    assert not np.allclose(first[0], first[1])


@pytest.mark.parametrize("precision", [1, 30])
def test_hierarchies_are_centred_as_their_data_asks(precision):
    known = zoo.centred_schools(precision)
    fit = pmr.fit(known.problem, pmr.NUTS(target_accept=0.8))  # so that refined steps cannot stand in for centring
    known.assert_matched_by(fit)
    assert set(fit.draws) == {"mu", "tau", "theta"}
    assert fit.diagnostics.traces["diverging"].mean() < 0.005
    assert fit.diagnostics.figures["gradients"] < 150_000


def test_a_funnel_left_centred_is_not_ok():
    fit = pmr.fit(zoo.centred_schools().problem, pmr.NUTS(reparameterize=False, draws=2000, target_accept=0.5))
    assert any("diverged" in problem for problem in fit.diagnostics.problems)
    assert fit.diagnostics.figures["e_bfmi"] < 0.4


def test_hundreds_of_short_chains_are_judged_by_nested_r_hat():
    known = zoo.constrained()
    fit = pmr.fit(known.problem, pmr.NUTS(chains=128, draws=20, max_depth=4))
    known.assert_matched_by(fit, mean=0.1, sd=0.1)
    assert fit.summary().r_hat.max() == fit.diagnostics.figures["r_hat"] <= 1.01 < mixing(fit.draws).r_hat.max()

    def apart():
        pyro.sample(
            "x", dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), dist.Normal(torch.tensor([-9.0, 9]), 1))
        )

    assert pmr.fit(pmr.Problem(apart), pmr.NUTS(chains=128, draws=20, max_depth=4)).diagnostics.figures["r_hat"] > 1.1


def test_depth_hits_are_counted():
    figures = pmr.fit(zoo.mild_regression().problem, pmr.NUTS(max_depth=1, draws=100)).diagnostics.figures
    assert figures["depth_hits"] > 100
    assert figures["e_bfmi"] > 0.3


def test_many_latents_get_a_low_rank_metric():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, torch.logspace(-2, 2, 700)).to_event(1))
        pyro.sample("y", dist.Normal((x / torch.logspace(-2, 2, 700)).mean(), 0.001), obs=torch.tensor(0.0))

    fit = pmr.fit(pmr.Problem(model), pmr.NUTS(draws=150))
    assert np.abs(np.log(fit.draws["x"].std((0, 1)) / np.logspace(-2, 2, 700))).max() < 0.2
    assert fit.diagnostics.traces["steps"].mean() < 64


def test_ctrl_c_keeps_the_draws_so_far(monkeypatch):
    step, calls = NutsChains.next_draws, iter(range(3))

    def interrupted(self, most, thin):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return step(self, 10, thin)

    monkeypatch.setattr(NutsChains, "next_draws", interrupted)
    fit = pmr.fit(zoo.mild_regression().problem, "nuts")
    assert fit.draws["beta"].shape[1:] == (30, 3)
    assert "Interrupted" in fit.diagnostics.problems[0]


def test_nuts_is_calibrated_by_simulation():
    """The truth's rank among the draws is uniform over data sets drawn from the prior (Talts et al. 2018)."""
    sets = 200

    def model(y=None):
        with pyro.plate("sets", sets):
            scale = pyro.sample("scale", dist.LogNormal(0.0, 0.4))
            centre = pyro.sample("centre", dist.Normal(0.0, 1.0))
            with pyro.plate("rows", 5):
                pyro.sample("y", dist.Normal(centre, scale), obs=y)

    pyro.set_rng_seed(0)
    truth = pyro.poutine.trace(model).get_trace().nodes
    fit = pmr.fit(pmr.Problem(model, truth["y"]["value"]), pmr.NUTS(draws=100))
    for site in ("scale", "centre"):
        ranks = np.sort((fit.posterior.pooled(site) < truth[site]["value"].numpy()).mean(0))
        assert np.abs(ranks - np.linspace(0, 1, sets)).max() < 1.63 / sets**0.5  # Kolmogorov's 1% point


def test_metropolis_weighs_both_modes():
    fit = pmr.fit("bimodal", pmr.Metropolis(ess=5000))
    assert (fit.draws["x"] > 2.5).mean() == pytest.approx(0.6975, abs=0.02)
    assert fit.diagnostics.figures["ess_bulk"] >= 5000
    assert fit.diagnostics.figures["acceptance"] == pytest.approx(0.44, abs=0.05)


@pytest.mark.parametrize(("step", "acceptance"), [(0.5, 0.85), (1, 0.72), (2, 0.56), (4, 0.41), (8, 0.26)])
def test_a_fixed_step_has_its_known_acceptance(step, acceptance):
    fit = pmr.fit("bimodal", pmr.Metropolis(step=step, draws=1500))
    assert fit.diagnostics.figures["acceptance"] == pytest.approx(acceptance, abs=0.02)


def test_an_asymmetric_proposal_is_corrected_for():
    def proposal(now):
        return {
            "rate": dist.Normal(now["rate"] + 0.05, 0.2),
            "shares": dist.Dirichlet(1 + 10 * now["shares"]),
            "speed": dist.LogNormal(now["speed"].log(), 0.5),
        }

    known = zoo.constrained()
    known.assert_matched_by(pmr.fit(known.problem, pmr.Metropolis(proposal=proposal)))


def test_langevin_on_mini_batches():
    known = zoo.mild_regression(5000)
    fit = pmr.fit(known.problem, pmr.SGLD(batch_size=100))
    known.assert_matched_by(fit, mean=0.12, sd=0.1)
    assert fit.diagnostics.ok


@pytest.mark.parametrize(
    ("known", "settings"),
    [
        (zoo.mild_regression(5000), {"batch_size": 4, "step": 0.9}),
        (zoo.constrained(), {"step": 1.8}),
        (zoo.mild_regression(), {"step": 3}),
    ],
)
def test_too_large_a_langevin_step_is_caught(known, settings):
    fit = pmr.fit(known.problem, pmr.SGLD(draws=1000, **settings))
    assert any("step is too large" in problem for problem in fit.diagnostics.problems)
