import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrometer as pmr
from pyrometer.inference import verdict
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
    assert comparison.table.mean_error["normal"] < 0.15


def test_compare_keeps_a_guides_own_tolerance():
    methods = {tolerance: pmr.SVI(held_at(0.7), tolerance=tolerance) for tolerance in (0.5, 0.15)}
    comparison = pmr.compare(pmr.Problem(standard_normal), methods | {"nuts": "nuts"})
    assert comparison.reference == "nuts"
    assert comparison.table.ok.tolist() == [True, False, True]


def test_a_heavy_tail_that_a_short_run_misses_is_seldom_an_excuse():
    """The guide has 0.72 of the true sd. Even 16,000 draws of so heavy a tail understate it now and then."""
    problem = pmr.Problem(lambda: pyro.deterministic("copies", pyro.sample("mu", dist.StudentT(3.0)).expand(101)))
    assert sum(pmr.fit(problem, "full_rank", seed=seed).diagnostics.ok for seed in range(24)) <= 4


def test_a_heavy_tail_gets_no_allowance_where_a_longer_run_is_left_out(monkeypatch):
    """With the allowance, half of the seeds pass."""
    monkeypatch.setattr(verdict, "_LONGER_LATENTS", 0)
    problem = pmr.Problem(lambda: pyro.sample("mu", dist.StudentT(3.0)))
    assert sum(pmr.fit(problem, "full_rank", seed=seed).diagnostics.ok for seed in range(40)) <= 14
