"""Separate modes: those that differ only in labels, those that do not, and those that a circle joins."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrometer as pmr

NOISE = torch.randn(200, generator=torch.Generator().manual_seed(0))


def test_switched_labels_fool_neither_r_hat_nor_the_comparison():
    def model(y):
        share = pyro.sample("share", dist.Beta(2.0, 2.0))
        means = pyro.sample("means", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Bernoulli(share))
            pyro.sample("y", dist.Normal(means[z.long()], 1.0), obs=y)

    y = torch.randn(150, generator=torch.Generator().manual_seed(0)) + torch.where(torch.arange(150) < 50, -4, 4)
    comparison = pmr.compare(pmr.Problem(model, y), ["normal", "nuts"])
    first = comparison.fits["nuts"].draws["means"][..., 0].mean(1)
    assert np.ptp(first) > 6, "the chains were meant to choose different labels"
    assert comparison.table.ok.all(), comparison.table.verdict.tolist()
    summary = comparison.fits["nuts"].summary()
    assert summary.r_hat.max() == comparison.table.r_hat["nuts"]
    assert summary["mean"][["share", "means[0]", "means[1]"]].tolist() == pytest.approx([2 / 3, -4, 4], abs=0.2)
    assert comparison.table.mean_error["normal"] < 0.15


def test_labels_switch_under_a_hidden_markov_model_too(tmp_path):
    def model(y):
        move = pyro.sample("move", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
        levels = pyro.sample("levels", dist.Normal(0.0, 5.0).expand([2]).to_event(1))
        pyro.sample("y", dist.DiscreteHMM(torch.zeros(2), move.log(), dist.Normal(levels, 0.7)), obs=y)

    fit = pmr.fit(pmr.Problem(model, 3.0 * (torch.arange(60) // 10 % 2) + 0.7 * NOISE[:60]), "nuts")
    assert fit.diagnostics.ok
    assert fit.summary("levels")["mean"].tolist() == pytest.approx([0, 3], abs=0.3)
    fit.save(tmp_path / "hmm.fit")
    assert pmr.load(tmp_path / "hmm.fit").summary().equals(fit.summary())


def mixture(y, prior_sds, unit):
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(len(prior_sds))))
    means = pyro.sample("means", dist.Normal(0.0, prior_sds * unit).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(means[pyro.sample("z", dist.Categorical(shares))], unit), obs=y)


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_a_prior_that_tells_labels_apart_is_no_symmetry(unit):
    y, prior_sds = NOISE + torch.where(torch.arange(200) < 130, 2, 10), torch.tensor([5.0, 10.0])
    centres, prior = torch.stack([y[:130].mean(), y[130:].mean()]), dist.Normal(0.0, prior_sds)
    in_order = (prior.log_prob(centres) - prior.log_prob(centres.flip(0))).sum().sigmoid().item()
    problem = pmr.Problem(mixture, y * unit, prior_sds, unit)
    assert "r_hat" in pmr.fit(problem, "nuts").diagnostics.codes
    for method in ("auto", pmr.NUTS(jumps=True)):
        fit = pmr.fit(problem, method)
        assert fit.diagnostics.ok
        assert (np.diff(fit.draws["means"]) > 0).mean() == pytest.approx(in_order, abs=0.04)


def test_only_the_components_that_can_change_places_are_ordered():
    y = NOISE[:150] + torch.tensor([-8.0, 0, 8]).repeat(50)
    fit = pmr.fit(pmr.Problem(mixture, y, torch.tensor([10.0, 0.1, 10.0]), 1.0), "nuts")
    assert [each.members for each in fit.posterior.symmetries] == [(0, 2)]
    assert fit.summary("means")["mean"].tolist() == pytest.approx([-8, 0, 8], abs=0.4)


def test_a_light_mode_far_away_is_not_left_out():
    far = dist.MixtureSameFamily(
        dist.Categorical(torch.tensor([0.995, 0.005])), dist.Normal(torch.tensor([0.0, 20]), 1)
    )
    assert "missed_mode" in pmr.fit(pmr.Problem(lambda: pyro.sample("x", far)), "normal").diagnostics.codes


@pytest.mark.parametrize("method", ["nuts", "normal"])
@pytest.mark.parametrize(
    "prior", [dist.VonMises(0.0, 1e-3), dist.Uniform(-np.pi, np.pi), dist.Uniform(np.pi, 3 * np.pi)]
)
def test_an_angle_whose_posterior_spans_the_ends_of_its_range(prior, method):
    def model():
        pyro.sample("y", dist.VonMises(pyro.sample("angle", prior), 100.0), obs=torch.tensor(3.1))

    fit = pmr.fit(pmr.Problem(model), method)
    turned = fit.draws["angle"] % (2 * np.pi)
    assert fit.diagnostics.ok
    assert (turned.mean(), turned.std()) == pytest.approx((3.1, 0.1), abs=0.012)
    assert fit.summary()["mean"].item() == pytest.approx(fit.draws["angle"].mean())
