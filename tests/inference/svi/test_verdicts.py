import json

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrometer as pmr
from pyrometer.inference.svi import verdict
from tests import zoo


def standard_normal():
    pyro.sample("x", dist.Normal(0.0, 1.0))


def held_at(scale):
    return lambda: pyro.sample("x", dist.Normal(pyro.param("loc", torch.tensor(0.0)), scale))


@pytest.mark.parametrize("seed", range(3))
def test_k_hat_alone_never_passes_a_narrow_guide(seed):
    fit = pmr.fit(pmr.Problem(standard_normal), pmr.SVI(held_at(0.6)), seed=seed)
    assert "sds are too small" in fit.diagnostics.problems[0]


def test_a_wide_guide_and_a_collapsed_one_are_named_as_such():
    wide, collapsed = (pmr.fit(pmr.Problem(standard_normal), pmr.SVI(held_at(scale))) for scale in (1.6, 1e-7))
    assert "sds are too large" in wide.diagnostics.problems[0]
    assert "near zero" in collapsed.diagnostics.problems[0]


def test_heavy_tails_are_not_passed_by_default():
    fit = pmr.fit(pmr.Problem(lambda: pyro.sample("x", dist.StudentT(4.0))))
    assert fit.method.name == "nuts"


@pytest.mark.parametrize(
    ("known", "cheapest"),
    [(zoo.independent_rows(), "normal"), (zoo.raw_regression(), "full_rank"), (zoo.centred_schools(), "nuts")],
)
def test_auto_stops_at_the_cheapest_method_that_is_right(known, cheapest):
    fit = pmr.fit(known.problem)
    assert (fit.method.name, fit.diagnostics.ok) == (cheapest, True)
    known.assert_matched_by(fit, mean=0.15, sd=0.15)


def test_a_posterior_too_large_to_check_is_not_ok():
    fit = pmr.fit(pmr.Problem(zoo.rows_model, torch.zeros(6000)), pmr.SVI(steps=60))
    assert "could not be checked" in fit.diagnostics.problems[-1]


def test_compare_keeps_a_guides_own_tolerance():
    methods = {tolerance: pmr.SVI(held_at(0.7), tolerance=tolerance) for tolerance in (0.5, 0.15)}
    comparison = pmr.compare(pmr.Problem(standard_normal), methods | {"nuts": "nuts"})
    assert comparison.reference == "nuts"
    assert comparison.table.ok.tolist() == [True, False, True]


@pytest.mark.parametrize("longer_run", [True, False])
def test_a_gaussian_never_passes_for_a_t3(longer_run, monkeypatch):
    """It has 0.72 of the true sd, which any finite run understates."""
    monkeypatch.setattr(verdict, "_LONGER_LATENTS", 100 * longer_run)
    problem = pmr.Problem(lambda: pyro.sample("mu", dist.StudentT(3.0)))
    assert not any(pmr.fit(problem, "full_rank", seed=seed).diagnostics.ok for seed in range(20))


def test_even_weights_do_not_vouch_for_a_tail_that_the_guide_never_reaches():
    slab = dist.MixtureSameFamily(
        dist.Categorical(torch.tensor([0.995, 0.005])), dist.Normal(0, torch.tensor([1.0, 15]))
    )
    fit = pmr.fit(pmr.Problem(lambda: pyro.sample("x", slab)), pmr.SVI("normal", check="reweighting"))
    assert fit.draws["x"].std() < 0.8 * slab.stddev
    assert not fit.diagnostics.ok


def banana():
    pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(0.0, 1.0)) ** 2, 0.3))


@pytest.mark.parametrize(("method", "seed"), [("flow", 0), ("nuts", 0), ("nuts", 7), ("nuts", 26)])
def test_a_curved_tail_is_right_or_not_ok(method, seed):
    fit = pmr.fit(pmr.Problem(banana), method, seed=seed)
    assert fit.diagnostics.ok or method == "flow"
    assert not fit.diagnostics.ok or fit.draws["y"].std() == pytest.approx(2.09**0.5, rel=0.15)


def test_a_concentration_keeps_its_upper_tail():
    hits = torch.tensor([18.0, 17, 16, 15, 14, 14, 13, 12, 11, 11, 10, 10, 10, 10, 10, 9, 8, 7])

    def model():
        mean, kappa = pyro.sample("mean", dist.Uniform(0.0, 1.0)), pyro.sample("kappa", dist.Pareto(1.0, 1.5))
        with pyro.plate("players", 18):
            chance = pyro.sample("chance", dist.Beta(mean * kappa, (1 - mean) * kappa))
            pyro.sample("hits", dist.Binomial(45, chance), obs=hits)

    mean, kappa = torch.linspace(0.15, 0.4, 80).double()[:, None, None], torch.linspace(0, 20, 1500).double().exp()
    levels = dist.BetaBinomial(mean * kappa[:, None], (1 - mean) * kappa[:, None], 45).log_prob(hits).sum(-1)
    weights = (levels.logsumexp(0) - 1.5 * kappa.log()).softmax(0)
    fit = pmr.fit(pmr.Problem(model), pmr.NUTS(ess=8000))
    assert fit.diagnostics.ok
    assert (fit.draws["kappa"] > 1200).mean() == pytest.approx(weights[kappa > 1200].sum().item(), rel=0.4)


@pytest.mark.parametrize("size", [1, 10])
def test_a_hard_bound_is_no_divergence(size):
    def model():
        x = pyro.sample("x", dist.Normal(torch.zeros(size), 1.0).to_event(1))
        pyro.factor("wall", torch.where(x[0] > 0, 0.0, -torch.inf))

    fit = pmr.fit(pmr.Problem(model), "nuts")
    assert (fit.diagnostics.ok, fit.diagnostics.figures["divergences"]) == (True, 0)
    assert fit.draws["x"][..., 0].mean() == pytest.approx((2 / np.pi) ** 0.5, abs=0.07)


def test_rats_mix(real_data):
    data = json.loads((real_data / "posteriordb/rats_data-rats_model/data.json").read_text())
    rat, age, weight = torch.tensor(data["rat"]) - 1, torch.tensor(data["x"]) - data["xbar"], torch.tensor(data["y"])

    def effects(name):
        mean = pyro.sample(f"mu_{name}", dist.Normal(0.0, 100.0))
        return pyro.sample(name, dist.Normal(mean, scale(name)).expand([30]).to_event(1))[rat]

    def scale(name):
        return pyro.sample(f"sigma_{name}", dist.ImproperUniform(dist.constraints.positive, (), ()))

    def model():
        pyro.sample("y", dist.Normal(effects("alpha") + effects("beta") * age, scale("y")).to_event(1), obs=weight)

    for seed in range(3):
        fit = pmr.fit(pmr.Problem(model), "nuts", seed=seed)
        assert fit.diagnostics.ok
        assert fit.summary().loc["mu_alpha", ["mean", "sd"]].tolist() == pytest.approx([242.5, 2.7], abs=0.35)


def test_compare_keeps_a_samplers_failed_check():
    comparison = pmr.compare(pmr.Problem(standard_normal), {"short": pmr.NUTS(chains=500, draws=3), "nuts": "nuts"})
    assert comparison.fits["short"].diagnostics.codes == {"mixing_unchecked"}


def test_a_looser_stopping_rule_is_no_looser_verdict():
    fit = pmr.fit(pmr.Problem(standard_normal), pmr.NUTS(chains=2, max_draws=40, ess=5, r_hat=2))
    assert "ess" in fit.diagnostics.codes


def test_the_best_method_does_not_follow_the_clocks_noise():
    comparison = pmr.compare(pmr.Problem(standard_normal), ["full_rank", "nuts"])
    for seconds, best in (([0.1, 0.2], "full_rank"), ([0.2, 0.1], "full_rank"), ([30, 2], "nuts")):
        comparison.table["seconds"] = seconds
        assert comparison.best == best


@pytest.mark.parametrize("sd", [0.5, 2.0])
def test_a_guide_over_few_states_gets_a_verdict(sd):
    def coins():
        total = pyro.sample("z", dist.Bernoulli(0.3)) + pyro.sample("w", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(total, sd), obs=torch.tensor(1.0))

    assert pmr.fit(pmr.Problem(coins), "gumbel").diagnostics.ok == (sd > 1)  # a precise total ties the two together
