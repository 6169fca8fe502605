"""An edit to a scenario's model.py reaches its fit and its predictions, or they refuse."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest

import pyrometer as pmr
from pyrometer.decisions.recommend import recommend
from pyrometer.inference.method import Context
from pyrometer.inference.posterior import Draws
from tests.saved.small import SMALL, fitted

SHIFTS = {"recommender": ("mean = u[", "mean = 0.25 + u["), "gene_expression": ("mean = inter", "mean = 0.25 + inter")}
# The scenario, the edit, and then what a new fit does and what predictions from the old draws do.
EDITS = [
    ("recommender", *SHIFTS["recommender"], "moves", "moves"),
    ("recommender", "dist.Normal(mean, noise", "dist.Laplace(mean, noise", "moves", "refuses"),
    ("recommender", "LogNormal(-0.5 * one, one)", "LogNormal(one, 0.01 * one)", "moves", "stays"),
    ("gene_expression", *SHIFTS["gene_expression"], "moves", "moves"),
    ("gene_expression", "Normal(mean, noise)", "Normal(mean, 2 * noise)", "moves", "moves"),
    ("rul", "Weibull(log_scale, log_shape, failed[", "Weibull(log_scale + 1, log_shape, failed[", "moves", "moves"),
    ("rul", "- log_hazard.exp()", "- log_hazard.exp().log1p()", "refuses", "refuses"),
    ("rul", "prior_sd: float = 0.3", "prior_sd: float = 0.003", "moves", "stays"),
    ("segmentation", "logits=logits(images)", "logits=logits(images) + 1", "moves", "moves"),
    ("tomography", "project(rays, volume), noise", "project(rays, volume), 2 * noise", "moves", "moves"),
    ("segments", "dist.Normal(means[z],", "dist.Laplace(means[z] + 1,", "moves", "refuses"),
    ("retention", "BetaBinomial(rate * conc", "BetaBinomial(2 * rate * conc", "moves", "refuses"),
    ("fault_diagnosis", "logits=row.log()", "logits=row.log() / 2", "moves", None),
    ("bimodal", "dist.Normal(means, 1.0)", "dist.Normal(means + 1, 1.0)", "moves", None),
]


@pytest.fixture
def edit(monkeypatch):
    def edited(name, old, new):
        module = import_module(f"pyrometer.models.{name}" + ("" if name == "bimodal" else ".model"))
        source = Path(module.__file__).read_text().partition("@stored")[0]
        assert source.count(old) == 1
        namespace = {"__name__": module.__name__}
        exec(source.replace(old, new), namespace)
        for key in namespace.keys() & vars(module).keys():
            monkeypatch.setattr(module, key, namespace[key])

    return edited


def reopened(fit):
    """As a new process would hold it, with nothing yet derived from its draws."""
    return replace(fit, posterior=Draws(fit.draws))


def effect(before, after):
    try:
        found = after()
    except pmr.Unsupported as error:
        assert "cannot honour the model's" in str(error)
        return "refuses"
    pairs = [(found[key], before[key]) for key in before]
    return "stays" if all(a.shape == b.shape and np.allclose(a, b, atol=1e-4) for a, b in pairs) else "moves"


def problem_of(name, **options):
    return pmr.scenario(name, SMALL[name].data(0), **SMALL[name].options, **options)


@pytest.mark.parametrize(("name", "old", "new", "fitting", "predicting"), EDITS)
def test_fit_and_predictions_follow_or_refuse(name, old, new, fitting, predicting, edit):
    fit, rows = fitted(name), SMALL[name].data(1)
    draws, before = fit.draws, reopened(fit).predict(rows)[["mean", "sd"]] if predicting else None
    edit(name, old, new)
    assert effect(draws, lambda: pmr.fit(problem_of(name), SMALL[name].method).draws) == fitting
    if predicting:
        assert effect(before, lambda: reopened(fit).predict(rows)) == predicting
    if name == "rul":  # a few rows take another path
        assert effect(before[:3], lambda: reopened(fit).predict(rows[:3])) == predicting


@pytest.mark.parametrize("name", SHIFTS)
def test_a_shift_moves_predictions_by_just_that(name, edit):
    fit, rows = fitted(name), SMALL[name].data(1)
    fit = replace(fit, scenario=replace(fit.scenario, bounds=(-99, 99))) if name == "recommender" else fit
    before = fit.predict(rows)
    edit(name, *SHIFTS[name])
    wanted = before + 0.25 * fit.scenario.scale * before.columns.isin(["mean", "lower", "upper"])
    np.testing.assert_allclose(reopened(fit).predict(rows), wanted, atol=1e-4)


def test_recommendations_follow_and_an_update_refuses(edit):
    fit = fitted("recommender")
    edit("recommender", "+ v[..., 0] +", "- 3 * v[..., 0] +")
    fit, items = reopened(fit), fit.scenario.known.items.names
    means = fit.predict(pd.DataFrame({"user": "new", "item": items}, items))["mean"]
    top = recommend(fit, "new", 3, "mean")
    np.testing.assert_allclose(top["mean"], means.nlargest(3), atol=1e-4)
    with pytest.raises(pmr.Unsupported, match=r"update cannot honour .* rating"):
        fit.update(SMALL["recommender"].data(1))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("recommender", "mean + slope *", "mean - slope *"),
        ("recommender", "Gamma(STEADINESS * one,", "Gamma(9 * one,"),
        ("recommender", "    user_prior, item", '    pyro.factor("quiet", -noise)\n    user_prior, item'),
        ("gene_expression", "dist.HalfCauchy(one))", "dist.HalfNormal(one))"),
        ("gene_expression", "dist.Normal(zero, one)", "dist.Normal(zero, 9 * one)"),
        ("gene_expression", "HalfCauchy(one * odds", "HalfCauchy(noise * odds"),
    ],
)
def test_a_sweep_stands_down_for_a_prior_that_it_does_not_know(name, old, new, edit):
    problem = problem_of(name)
    assert problem.scenario.conditionals(problem, Context())
    edit(name, old, new)
    problem = problem_of(name)
    assert problem.scenario.conditionals(problem, Context()) is None


def test_newcomers_follow_the_users_priors():
    fit, row = fitted("recommender"), pd.DataFrame({"user": ["new"], "item": ["new"]})
    priors = {f"{side}_traits": dist.Laplace(0.0, 1e-4) for side in ("user", "item")}
    own = replace(fit.scenario, priors=priors | {"steadiness": dist.LogNormal(12.0, 0.1)})
    assert replace(reopened(fit), scenario=own).predict(row).sd[0] < 0.01 < fit.predict(row).epistemic_sd[0]


def test_segments_with_categories_pass_their_check():
    table = SMALL["segments"].data(0).assign(plan=["a", "b", "c", "a"] * 25)
    assert pmr.scenario("segments", table).scenario._departures() == []


def test_closed_forms_refuse_another_model(edit):
    edit("tomography", "project(rays, volume), noise", "project(rays, volume), 2 * noise")
    with pytest.raises(pmr.Unsupported, match=r"exact.* on images"):
        pmr.fit(problem_of("tomography"), "exact")
    fit = fitted("fault_diagnosis")
    edit("fault_diagnosis", "logits=row.log()", "logits=row.log() / 2")
    with pytest.raises(pmr.Unsupported, match="Counting cases"):
        fit.update(SMALL["fault_diagnosis"].data(1))
