import gzip
from dataclasses import replace
from inspect import getfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch

from pyrometer.data.records import pack, unpack
from pyrometer.decisions.recommend import recommend
from pyrometer.diagnostics.convergence import mixing
from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.errors import InputError
from pyrometer.inference.gibbs import Gibbs
from pyrometer.inference.mcmc.nuts import NUTS
from pyrometer.inference.method import Context
from pyrometer.inference.runner import run
from pyrometer.models.recommender.model import factorisation
from pyrometer.models.recommender.ridge import Normals, Ratings
from pyrometer.models.recommender.scenario import Recommender
from pyrometer.models.recommender.simulate import ratings

TABLE, TRUTH = ratings(0, users=80, items=300, count=8000)
TRAIN, TEST = TABLE[:7000], TABLE[7000:]


@pytest.fixture(scope="module")
def fit():
    return run(Recommender(rank=4).encode(TRAIN), Gibbs(draws=100, warmup=60), Context())


def test_the_model_to_copy_is_the_one_fitted(fit):
    assert fit.problem.model is factorisation
    assert all(isinstance(each, torch.Tensor | int) for each in fit.problem.args)
    assert "pyrometer" not in Path(getfile(factorisation)).read_text()


def test_batched_ridge_matches_a_plain_solve():
    generator = torch.Generator().manual_seed(0)
    owner, other = torch.randint(5, (2, 60), generator=generator)
    values, weight = torch.rand(60, generator=generator), torch.rand(5, generator=generator)
    traits, mean = torch.randn(2, 3, 5, generator=generator)
    normals, precision = Normals(Ratings.by(owner, 5, other, values), traits, weight), torch.ones(3) * 2
    misfit, found = normals.misfit(mean), normals.draw(mean, precision, spread=0)
    for n in range(5):
        own = other[owner == n]
        x, w = torch.cat([torch.ones(1, len(own)), traits[1:, own]]).T, weight[own]
        y = values[owner == n] - traits[0, own]
        wanted = torch.linalg.solve(x.T * w @ x + precision.diag(), x.T * w @ y + precision * mean[:, n])
        torch.testing.assert_close(found[:, n], wanted)
        torch.testing.assert_close(misfit[n] + w @ values[owner == n] ** 2, w @ (y - x @ mean[:, n]) ** 2)


def test_conditionals_agree_with_nuts_on_the_model():
    priors = {"noise": dist.Gamma(20.0, 30.0), "item_mean": dist.Laplace(0.2, 0.1)}
    problem = Recommender(rank=1, priors=priors).encode(ratings(1, users=5, items=6, count=20, rank=1)[0])
    fits = [run(problem, method, Context()) for method in (Gibbs(draws=500, warmup=50), NUTS(draws=250))]
    parts = [
        problem.scenario.identified(f.draws) | {n: f.draws[n] for n in ("noise", "user_scale", "item_mean")}
        for f in fits
    ]
    for name in parts[0]:
        first, second = (part[name] for part in parts)
        share = sum(1 / mixing({name: part[name]}).ess_bulk.to_numpy() for part in parts)
        tolerance = 4.5 * second.std((0, 1)) * np.sqrt(share)
        for moment in (np.mean, np.std):
            assert (abs(moment(first, (0, 1)) - moment(second, (0, 1))) < tolerance).all(), name


def test_scores_and_collapsed_factors(fit):
    scores = fit.evaluate(TEST)
    assert TRUTH.noise < scores.rmse < min(0.6, fit.scenario.baseline(TRAIN, TEST).scores.rmse)
    assert 0.86 < scores.coverage < 0.94
    assert fit.diagnostics.figures["active_factors"] == 2 and "2 of the 4 factors" in fit.diagnostics.notes[0]


def test_newcomers_start_from_the_prior(fit):
    doubt = fit.predict(pd.DataFrame({"user": ["u1", "new", "u1"], "item": ["i1", "i1", "new"]})).epistemic_sd
    assert (doubt[1:] > 1.5 * doubt[0]).all()


def test_folding_in_two_steps_gives_the_conditional_given_all(fit):
    items = np.arange(12)
    rows = pd.DataFrame({"user": "new", "item": [f"i{n}" for n in items], "rating": TRUTH.mean(3, items)})
    updated = fit.update(rows[:6]).update(rows[6:])
    traits, scenario = updated.scenario.traits(updated.posterior), updated.scenario
    others = traits.item.traits[:, scenario.known.items.find(rows["item"])].astype(float)
    x = np.concatenate([np.ones_like(others[..., :1]), others[..., 1:]], -1)
    y = (rows.rating.to_numpy() - scenario.centre) / scenario.scale - others[..., 0]
    at = {name: each[0] for name, each in updated.draws.items()}
    weight, prior = traits.steadiness[:, -1:] / at["noise"][:, None] ** 2, at["user_scale"] ** -2
    precision = weight[..., None] * (x.mT @ x) + prior[..., None] * np.eye(5)
    mean = at["user_mean"] + at["user_slope"] * scenario.known.users.idle
    gap = traits.user.traits[:, -1, :, None] - np.linalg.solve(
        precision, (weight * np.einsum("drk,dr->dk", x, y) + prior * mean)[..., None]
    )
    white = np.linalg.cholesky(precision).mT @ gap
    assert abs(white.mean()) < 4 / np.sqrt(white.size) and abs(white.std() - 1) < 4 / np.sqrt(2 * white.size)
    assert not set(recommend(updated, "new", 300)["item"]) & set(rows["item"])
    assert "new" not in fit.scenario.known.users.places


def test_a_new_item_is_folded_in(fit):
    users = np.arange(80)
    rows = pd.DataFrame({"user": [f"u{n}" for n in users], "item": "new", "rating": TRUTH.mean(users, 5)})
    assert fit.update(rows[:1]).update(rows[1:40]).evaluate(rows[40:]).rmse < fit.evaluate(rows[40:]).rmse / 2


def test_recommend_by_mean_is_the_top_of_predict(fit):
    unseen = sorted(set(TRAIN["item"]) - set(TRAIN["item"][TRAIN.user == "u1"]))
    means = fit.predict(pd.DataFrame({"user": "u1", "item": unseen}, unseen))["mean"]
    assert recommend(fit, "u1", 5, "mean")["item"].tolist() == means.nlargest(5).index.tolist()
    assert len(recommend(fit, "u1", 1000)) == len(unseen)


def test_thompson_explores_and_repeats_with_a_seed(fit):
    firsts = [recommend(fit, "stranger", 1, seed=seed)["item"][0] for seed in [*range(20), 0]]
    assert len(set(firsts)) > 3 and firsts[0] == firsts[-1]


def test_unrated_items_can_be_offered(fit):
    seen = TRAIN["item"][TRAIN.user == "u1"].iloc[0]
    offered = recommend(fit, "u1", 5, among=["fresh", seen, "novel", "fresh"], seed=0)
    assert sorted(offered["item"]) == ["fresh", "novel"] and offered.score[0] > offered.score[1]
    assert recommend(fit, "u1", among=[]).empty


def test_a_restored_fit_predicts_and_updates(fit):
    arrays = []
    scenario, posterior = unpack(pack((fit.scenario, fit.posterior), arrays), arrays)
    loaded = replace(fit, scenario=scenario, posterior=posterior, problem=None)
    pd.testing.assert_frame_equal(loaded.update(TEST[:5]).predict(TEST), fit.update(TEST[:5]).predict(TEST))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ratings.dat.gz", "1::007::4::9\n2::NA::3::9\n"),
        ("u.data", "1\t007\t4\t9\n2\tNA\t3\t9\n"),
        ("ratings.csv", "userId,movieId,rating,timestamp\n1,007,4,9\n2,NA,3,9\n"),
    ],
)
def test_publishers_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    scenario = Recommender().encode(Recommender().read(tmp_path / name)).scenario
    assert scenario.known.items.names == ["007", "NA"] and scenario.bounds == (3, 4)


def test_ids_that_lost_their_zeros_are_found():
    numbered = TRAIN.assign(user=TRAIN.user.str[1:].astype(int), item=TRAIN["item"].str[1:].astype(int))
    padded = numbered.assign(**{side: numbered[side].map("{:07}".format) for side in ("user", "item")})
    fit = run(Recommender(rank=1).encode(padded), Gibbs(draws=10, warmup=5), Context())
    pd.testing.assert_frame_equal(fit.predict(numbered[:50]), fit.predict(padded[:50]))
    pd.testing.assert_frame_equal(recommend(fit, 1, seed=0), recommend(fit, "0000001", seed=0))


def test_bad_input(fit):
    with pytest.raises(InputError, match="'rating' has 'good' in row 1, which is not a number"):
        fit.update(pd.DataFrame({"user": ["x"], "item": ["y"], "rating": ["good"]}))
    with pytest.raises(InputError, match="Unknown column 'item'"):
        fit.predict(TEST[["user"]])
    with pytest.raises(InputError, match="Which column is the user"):
        Recommender().encode(TEST.rename(columns={"user": "who"}))
    with pytest.raises(InputError, match="k must be"):
        recommend(fit, "u1", 0)


def test_movielens(real_data):
    table = Recommender().read(real_data / "recsys/ml-latest-small/ratings.csv.gz")
    held = np.arange(len(table)) % 5 == 4
    scores = run(Recommender().encode(table[~held]), Gibbs(), Context()).evaluate(table[held])
    assert scores.rmse <= 0.836 and 0.87 <= scores.coverage <= 0.93


def test_an_update_is_unchecked_and_keeps_its_parents_faults(fit):
    assert fit.update(TEST[:5]).diagnostics.codes == fit.diagnostics.codes | {"unchecked"} != {"unchecked"}
    twice = replace(fit, diagnostics=Diagnostics()).update(TEST[:5]).update(TEST[5:9]).diagnostics
    assert [each.code for each in twice.problems] == ["unchecked"] and "r_hat" not in twice.figures


def test_an_update_refuses_a_prior_that_it_would_ignore(fit):
    scenario = replace(fit.scenario, priors={"steadiness": dist.Gamma(2.0, 2.0)})
    own = replace(fit, posterior=replace(fit.posterior), scenario=scenario)
    with pytest.raises(InputError, match="prior on steadiness"):
        own.update(TEST[:5])
