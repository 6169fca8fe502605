"""What is particular to each guide."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrometer as pmr
from pyrometer.guides.gumbel import relaxed_log_weights
from tests import zoo


@pytest.mark.parametrize("name", ["mixture", "flow"])
def test_rich_guides_find_both_modes(name):
    fit = pmr.fit("bimodal", name)
    assert (fit.draws["x"] > 2.5).mean() == pytest.approx(0.6975, abs=0.02)
    assert -fit.diagnostics.figures["elbo"] < (0.01 if name == "mixture" else 0.03)
    assert fit.diagnostics.ok


def test_one_gaussian_locks_on_the_heavier_mode_and_says_so():
    fit = pmr.fit("bimodal", "normal")
    assert np.ravel(fit.posterior.moments("x")) == pytest.approx([4.95, 1.06], abs=0.08)
    assert -fit.diagnostics.figures["elbo"] == pytest.approx(0.343, abs=0.02)
    assert "different modes" in fit.diagnostics.problems[0]


def test_mixture_weighs_distant_modes_in_several_dimensions():
    def model():
        centres = torch.tensor([[-9.0, -9, 0], [9, 0, 9], [0, 12, -6]])
        parts = dist.Normal(centres, torch.tensor([[0.5], [1], [2]])).to_event(1)
        pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.2, 0.5, 0.3])), parts))

    fit = pmr.fit(pmr.Problem(model))
    x = fit.draws["x"][0]
    assert [(x[:, 1] < -6).mean(), (x[:, 2] > 4).mean()] == pytest.approx([0.2, 0.5], abs=0.03)
    assert (fit.method.name, fit.diagnostics.problems) == ("mixture", ())


def test_laplace_copes_with_a_singular_hessian():
    def model():
        x = pyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        pyro.sample("y", dist.Normal(x.sum(), 1.0), obs=torch.tensor(2.0))

    fit = pmr.fit(pmr.Problem(model), pmr.SVI("laplace", check=False))
    total = fit.draws["x"].sum(-1)
    assert (total.mean(), total.std()) == pytest.approx((2, 1), abs=0.06)
    assert "singular" in fit.diagnostics.problems[0]


def test_relaxed_weights_stay_finite_when_cold():
    logits = torch.randn(2000, 100, generator=torch.Generator().manual_seed(0)).requires_grad_()
    log_weights = relaxed_log_weights(logits, 0.05)
    assert log_weights.isfinite().all()
    assert torch.autograd.grad((log_weights.exp() * torch.arange(100)).sum(), logits)[0].isfinite().all()


def test_gumbel_trains_cold_on_a_hundred_classes():
    problem = pmr.Problem(zoo.classes_model, torch.linspace(-40, 40, 10), torch.linspace(-50, 50, 100))
    fit = pmr.fit(problem, pmr.SVI("gumbel", {"temperature": 0.05}, steps=300, check=False))
    assert np.isfinite(fit.diagnostics.traces["elbo"]).all()
    assert np.abs(fit.draws["z"].mean((0, 1)) - np.linspace(9.9, 89.1, 10)).max() < 1


def test_the_three_estimators_match_enumeration_on_ambiguous_rows():
    problem, variances = pmr.scenario("segments"), {}
    truth = pmr.fit(problem, "nuts").draws["segment"].mean((0, 1))
    ambiguous = np.maximum(truth, 1 - truth) < 0.9
    assert ambiguous.mean() > 0.2
    for estimator in ("relaxed", "score", "enumerate"):
        fit = pmr.fit(problem, pmr.SVI("gumbel", {"estimator": estimator}, check=False))
        assert np.abs(fit.draws["segment"].mean((0, 1)) - truth)[ambiguous].mean() < 0.05
        variances[estimator] = fit.diagnostics.figures["gradient_variance"]
    assert variances["enumerate"] < min(variances["relaxed"], variances["score"])


@pytest.mark.parametrize("estimator", ["relaxed", "score"])
def test_gumbel_selects_variables_that_cannot_be_enumerated(estimator):
    def spike_and_slab(x, y):
        with pyro.plate("columns", x.shape[1]):
            used = pyro.sample("used", dist.Bernoulli(0.3))
            size = pyro.sample("size", dist.Normal(0.0, 2.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(x @ (used * size), 1.0), obs=y)

    x = torch.randn(80, 6, generator=torch.Generator().manual_seed(0))
    problem = pmr.Problem(spike_and_slab, x, 2 * x[:, 1] - 2 * x[:, 4])
    used = pmr.fit(problem, pmr.SVI("gumbel", {"estimator": estimator})).draws["used"].mean((0, 1))
    assert (used > 0.5).tolist() == [False, True, False, False, True, False]
    with pytest.raises(pmr.Unsupported, match="gibbs"):
        pmr.fit(problem, "nuts")


def test_amortized_serves_new_rows_without_a_refit(tmp_path):
    fit = pmr.fit(zoo.independent_rows(200).problem, pmr.SVI("amortized", batch_size=50, check=False))
    new = torch.tensor([-1.5, 0.25, 1.0])
    z = fit.predict(new)["z"][0]
    assert z.mean(0) == pytest.approx(0.8 * new.numpy(), abs=0.05)
    assert z.std(0) == pytest.approx(np.full(3, 0.2**0.5), rel=0.1)
    assert fit.draws["z"].shape[-1] == 200
    fit.save(tmp_path / "fit")
    np.testing.assert_array_equal(pmr.load(tmp_path / "fit", model=zoo.rows_model).predict(new)["z"][0], z)
