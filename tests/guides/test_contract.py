"""Every guide, on a conjugate model whose posterior it can represent exactly."""

import numpy as np
import pyro
import pytest
import torch

import pyrometer as pmr
from pyrometer.guides import GUIDES
from tests import zoo

FULL = [name for name in GUIDES if name != "map"]


def known_for(name):
    return zoo.independent_classes() if name == "gumbel" else zoo.independent_rows()


@pytest.mark.parametrize("name", FULL)
def test_mean_spread_and_evidence_are_exact(name):
    known = known_for(name)
    fit = pmr.fit(known.problem, name)
    count = fit.draws["mu"].size  # independent, so five standard errors are these
    known.assert_matched_by(fit, mean=5 / count**0.5, sd=5 / (2 * count) ** 0.5)
    figures = fit.diagnostics.figures
    assert figures["log_evidence"] == pytest.approx(known.log_evidence, abs=0.02)
    assert -0.08 < figures["elbo"] - known.log_evidence < 4 * figures["elbo_error"] + 1e-4
    assert figures["elbo"] == pytest.approx(figures["expected_log_joint"] + figures["entropy"])
    assert figures["elbo"] == pytest.approx(figures["fit"] - figures["kl_to_prior"])
    assert list(fit.summary().columns) == ["mean", "sd", "q05", "q50", "q95"]
    assert len(fit.diagnostics.traces["elbo"]) == figures["steps"]
    assert (fit.diagnostics.problems, fit.tier) == ((), "compiled")


def test_map_finds_the_mode_in_the_models_own_space_and_is_never_ok():
    fit = pmr.fit(zoo.constrained().problem, "map")
    assert fit.draws["rate"].mean() == pytest.approx(4 / 7, abs=0.005)
    assert fit.draws["speed"].mean() == pytest.approx(2.5, abs=0.02)
    assert "no uncertainty" in fit.diagnostics.problems[0]


@pytest.mark.parametrize("name", GUIDES)
def test_it_trains_under_pyros_own_svi(name):
    known = known_for(name)
    model, args = known.problem.model, known.problem.args
    with pyro.get_param_store().scope():
        pyro.set_rng_seed(0)
        guide = GUIDES[name](model)
        steps = 200 if name in ("flow", "mixture") else 500
        svi = pyro.infer.SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.15, "lrd": 0.02 ** (1 / steps)}), guide.loss)
        for _ in range(steps):
            svi.step(*args)
        guide.finish()
        draws = pyro.infer.Predictive(model, guide=guide, num_samples=400)(*args)
    mean, sd = known.moments["mu"]
    # Four standard errors of 400 draws. The rate ends small enough that Adam's own noise is under one.
    assert draws["mu"].mean().item() == pytest.approx(mean, abs=4 * sd / 400**0.5)
    assert draws["mu"].std().item() == pytest.approx(0 if name == "map" else sd, abs=4 * sd / 800**0.5)
    assert draws["z"].shape[-1] == 6


@pytest.mark.parametrize("name", ["normal", "full_rank", "mixture"])
@pytest.mark.parametrize("vectorized", [False, True])
def test_pyros_elbo_agrees_with_the_guides_own(name, vectorized):
    problem = zoo.independent_rows().problem
    with pyro.get_param_store().scope():
        pyro.set_rng_seed(0)
        guide = GUIDES[name](problem.model)
        own = np.array([guide.loss(problem.model, guide, *problem.args).item() for _ in range(60)])
        elbo = pyro.infer.Trace_ELBO(num_particles=20, vectorize_particles=vectorized, max_plate_nesting=1)
        theirs = np.array([elbo.loss(problem.model, guide, *problem.args) for _ in range(8)])
    assert abs(own.mean() - theirs.mean()) < 4 * np.hypot(own.std() / 60**0.5, theirs.std() / 8**0.5)


def test_two_guides_of_one_class_share_nothing():
    problem = zoo.independent_rows().problem
    with pyro.get_param_store().scope():
        first, second = GUIDES["normal"](problem.model), GUIDES["normal"](problem.model)
        svi = pyro.infer.SVI(problem.model, first, pyro.optim.Adam({"lr": 0.1}), pyro.infer.Trace_ELBO())
        svi.step(*problem.args)
        second(*problem.args)
    assert first.shift.any()
    assert not second.shift.any()


@pytest.mark.parametrize(
    ("name", "problem", "instead"),
    [
        ("gumbel", zoo.mild_regression().problem, "normal"),
        ("amortized", zoo.mild_regression().problem, "full_rank"),
        ("full_rank", pmr.Problem(zoo.rows_model, torch.zeros(3000)), "low_rank"),
        ("normal", pmr.Problem(lambda: pyro.sample("z", pyro.distributions.Bernoulli(0.3))), "exact"),
    ],
)
def test_a_guide_that_cannot_serve_names_one_that_can(name, problem, instead):
    with pytest.raises(pmr.Unsupported, match=instead):
        pmr.fit(problem, name)
