import ast
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.signal import lfilter

import pyrometer
from pyrometer.diagnostics.agreement import agreement, review_agreement
from pyrometer.diagnostics.convergence import mixing_and_spread, review_mixing, suspects
from pyrometer.diagnostics.findings import check
from pyrometer.diagnostics.hamiltonian import review_divergences, review_energy
from pyrometer.diagnostics.rank_statistics import rank_statistics


def test_a_problem_is_a_sentence_that_keeps_its_code():
    [problem] = pickle.loads(pickle.dumps(check(False, "ess", "Too few."))).problems
    assert (problem, problem.code) == ("Too few.", "ess")


def test_every_code_is_in_the_manual():
    package = Path(pyrometer.__file__).parent
    calls = (node for file in package.rglob("*.py") for node in ast.walk(ast.parse(file.read_text())))
    codes = {call.args[1].value for call in calls if isinstance(call, ast.Call) and ast.unparse(call.func) == "check"}
    assert codes <= set(re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs" / "verdicts.md").read_text()))


@pytest.mark.parametrize("seed", range(3))
def test_the_screen_finds_a_heavy_tailed_scalar_among_a_thousand(seed):
    rng = np.random.default_rng(seed)
    draws = rng.normal(size=(8, 500, 1000))
    draws[..., 0] = rng.standard_cauchy((8, 500)) + 3 * (np.arange(8) == 0)[:, None]
    assert "x[0]" in review_mixing(mixing_and_spread(suspects({"x": draws}, 6)), 1000).problems[0]


def test_one_slow_chain_fails_e_bfmi():
    energy = np.random.default_rng(0).normal(size=(8, 500))
    assert review_energy(np.zeros((8, 500), bool), energy).ok
    energy[0] = energy[0].cumsum()
    assert review_energy(np.zeros((8, 500), bool), energy).codes == {"e_bfmi"}


def test_a_few_divergences_matter_only_far_out_in_a_tail():
    positions = np.random.default_rng(0).exponential(size=(8, 500, 1))
    ranks = positions.ravel().argsort().argsort().reshape(8, 500)
    assert review_divergences(ranks % 800 == 400, positions).ok
    assert not review_divergences(ranks >= 3995, positions).ok


def test_a_spread_that_a_few_draws_decide_is_not_pinned_down():
    """A sixth of the mass is a thousand times further out, so that the 84% quantile lies on the cliff."""
    rng = np.random.default_rng(0)
    far = np.where(rng.random((8, 500)) < 0.16, 1000 * rng.lognormal(size=(8, 500)), 0)
    assert review_mixing(mixing_and_spread({"x": rng.normal(size=(8, 500)) + far}), 1000).codes == {"spread_unsettled"}
    assert review_mixing(mixing_and_spread({"x": rng.standard_cauchy((8, 500))}), 1000).ok


@pytest.mark.parametrize(
    ("chains", "draws", "superchains"), [(2, 4, 0), (4, 7, 0), (3, 101, 0), (8, 500, 0), (16, 30, 4)]
)
def test_the_rank_statistics_are_arvizs(chains, draws, superchains):
    noise = np.random.default_rng(draws).normal(size=(7, chains, draws))
    slow, antithetic = (lfilter([1], [1, -memory], noise[0]) for memory in (0.95, -0.7))
    apart, rare = noise[2] + np.arange(chains)[:, None], noise[3] > np.quantile(noise[3], 0.97)
    values = np.stack([noise[1], slow, antithetic, apart, rare, noise[4].round(), noise[5] / noise[6]])
    groups = np.arange(chains) * superchains // chains
    with np.errstate(all="ignore"):
        r_hat = array_stats.rhat_nested(values, groups) if superchains else array_stats.rhat(values)
        sizes = array_stats.ess(values, method="bulk"), array_stats.ess(values, method="tail", prob=(0.05, 0.95))
        np.testing.assert_allclose(rank_statistics(values, superchains), np.column_stack([*sizes, r_hat]), rtol=1e-9)


def test_one_wrong_class_is_not_lost_among_many_right_ones():
    rng = np.random.default_rng(0)
    own, reference = ({"z": rng.random((1, 4000, 50)) < 0.5, "count": rng.poisson(300, (1, 4000))} for _ in range(2))
    assert review_agreement(agreement(own, reference), "nuts", 0.15, 4000).ok
    own["z"][..., 7] = rng.random(4000) < 0.9
    assert "z[7]" in review_agreement(agreement(own, reference), "nuts", 0.15, 4000).problems[0]
