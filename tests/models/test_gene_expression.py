from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

from pyrometer.data.records import pack, unpack
from pyrometer.decisions.genes import genes
from pyrometer.diagnostics.convergence import mixing
from pyrometer.errors import InputError
from pyrometer.inference.gibbs import Gibbs
from pyrometer.inference.method import Context
from pyrometer.inference.runner import run
from pyrometer.models.gene_expression.scenario import GeneExpression
from pyrometer.models.gene_expression.simulate import expression

TABLE, TRUTH = expression(0, samples=160, genes=300, active=3, block=10)
TABLE.insert(0, "sample", [f"s{row}" for row in TABLE.index])


@pytest.fixture(scope="module")
def fit():
    return run(GeneExpression().encode(TABLE[:70]), Gibbs(chains=2, draws=100, warmup=60, thin=1), Context())


@pytest.mark.parametrize(("rows", "columns"), [(5, 6), (9, 2)])
def test_conditionals_match_importance_sampling_from_the_model(rows, columns):
    table, _ = expression(1, rows, columns, active=1, block=2)
    problem = GeneExpression(expected_genes=2, priors={"noise": dist.LogNormal(-0.3, 0.3)}).encode(table)
    with Context().isolated(), poutine.trace() as tracer, pyro.plate("particles", 300_000, dim=-2):
        problem()
    sites = tracer.trace.nodes
    weights = sites["y"]["fn"].log_prob(sites["y"]["value"]).sum(-1).softmax(0).numpy()
    draws = run(problem, Gibbs(chains=8, draws=300, warmup=30, thin=1), Context()).draws
    for name in ("beta", "intercept", "noise", "global_scale", "slab_variance"):
        shape = np.log if name not in ("beta", "intercept") else np.abs
        wanted, got = shape(sites[name]["value"].numpy().reshape(len(weights), -1)), shape(draws[name])
        share = 1 / mixing({name: got}).ess_bulk.to_numpy() + (weights**2).sum()
        assert (abs(got.mean((0, 1)) - weights @ wanted) < 4.5 * got.std((0, 1)) * share**0.5).all(), name


def test_the_true_genes_lead_and_predictions_are_calibrated(fit):
    top = genes(fit).head(3)
    assert set(top.index) == set(TRUTH[TRUTH != 0].index) and (top.probability > 0.9).all()
    assert (abs(top.effect - TRUTH[top.index]) < top.upper - top.lower).all()
    scores = fit.evaluate(TABLE[70:])
    assert scores.rmse < fit.scenario.baseline(TABLE[:70], TABLE[70:]).scores.rmse
    assert 0.78 < scores.coverage <= 1
    assert "'sample' was left out" in fit.diagnostics.notes[0]


def test_predictions_survive_saving_and_any_column_order(fit):
    arrays = []
    scenario, posterior = unpack(pack((fit.scenario, fit.posterior), arrays), arrays)
    shuffled = TABLE[70:].drop(columns="y").iloc[:, ::-1].rename(columns=str.upper)
    loaded = replace(fit, scenario=scenario, posterior=posterior, problem=None)
    pd.testing.assert_frame_equal(loaded.predict(shuffled), fit.predict(TABLE[70:]))


def test_categories_constants_and_gaps():
    table = TABLE.iloc[:20, :5].assign(batch=["a", "b"] * 10, flat=0.1)
    table.iloc[3, 2] = np.nan
    problem = GeneExpression().encode(table)
    assert problem.scenario.matrix.names[-3:] == ["flat", "batch=a", "batch=b"]
    assert problem.args[0][3, 0] == 0 and not problem.args[0][:, 3].any()
    assert torch.allclose(problem.args[0].mean(0), torch.zeros(6).double())


def test_bad_tables(fit):
    with pytest.raises(InputError, match="Unknown column 'gene_0007'"):
        fit.predict(TABLE.drop(columns="gene_0007"))
    with pytest.raises(InputError, match="'gene_0001' has 'high' in row 1,"):
        GeneExpression().encode(TABLE.assign(gene_0001=["high", *TABLE.gene_0001[1:]]))
    with pytest.raises(InputError, match="must vary"):
        GeneExpression().encode(TABLE.assign(y=1))


def test_a_wide_table_has_the_usual_limits_and_its_scales_are_checked():
    scenario = GeneExpression(target="y").encode(expression(0, samples=20, genes=600, active=3)[0]).scenario
    assert scenario.adapt(scenario.default_method()) == Gibbs()
    draws = dict.fromkeys(("intercept", "beta", "noise", "global_scale", "slab_variance"), np.zeros((1, 1)))
    assert scenario.identified(draws).keys() == draws.keys()
