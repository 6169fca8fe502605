import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import pyrometer as pmr
from pyrometer.data import batches
from pyrometer.data.records import pack, unpack
from pyrometer.diagnostics.scores import log_loss
from pyrometer.models.ctr.simulate import simulate, simulate_with_truth
from pyrometer.models.regression import scenario

PERSONAL = {"groups": ["user"], "slopes": ["discount"], "time": "time"}


def online(table, **options):
    return pmr.fit(pmr.scenario("ctr", table, **PERSONAL | options), "online")


@pytest.fixture(scope="module")
def stream():
    return simulate_with_truth(rows=4000, users=40)


@pytest.fixture(scope="module")
def fit(stream):
    return pmr.fit(pmr.scenario("ctr", stream[0][:2000], **PERSONAL), "nuts")


def test_intervals_hold_the_true_probability(fit, stream):
    clicks, truth = (each[2000:] for each in stream)
    predicted = fit.predict(clicks)
    assert fit.diagnostics.ok
    assert 0.82 < truth.probability.between(predicted.lower, predicted.upper).mean() < 0.98
    assert fit.evaluate(clicks).log_loss < fit.scenario.baseline(fit.problem.data, clicks).scores.log_loss


def test_the_online_gaussian_is_close_to_nuts(fit):
    gaussian = pmr.fit(fit.problem, "online").posterior
    for site in ("intercept", "beta", "curves", "user.effect", "user:discount.effect", "user.scale"):
        (mean, sd), (true_mean, true_sd) = gaussian.moments(site), fit.posterior.moments(site)
        assert (np.abs(mean - true_mean) < 0.3 * true_sd).all()
        np.testing.assert_allclose(sd, true_sd, rtol=0.2)


def test_explanations_add_up_and_tell_users_apart(fit, stream):
    clicks, truth = stream
    rows = clicks[:200].assign(discount=0.5)
    shares, predicted = fit.explain(rows), fit.predict(rows, level=1e-9)
    np.testing.assert_allclose(expit(shares["mean"].groupby(level=0).sum()), predicted.lower, atol=1e-6)
    personal, hunter = shares["mean"].xs("user:discount", level="term"), truth.bargain_hunter[:200]
    assert personal[hunter].mean() > 0 > personal[~hunter].mean()


def test_a_restored_scenario_updates_and_new_users_join(fit, stream):
    arrays = []
    restored = unpack(pack(fit.scenario, arrays), arrays)
    rows = stream[0][2000:2060].assign(user="newcomer", category="music", clicked=1)
    updated = restored.update(fit, rows, fit.context)
    pd.testing.assert_frame_equal(updated.predict(rows), fit.update(rows).predict(rows))
    assert updated.predict(rows)["mean"].mean() > 0.8 > 0.5 > fit.predict(rows)["mean"].mean()
    assert updated.draws["user.effect"].shape[-1] == 41


def test_a_failed_update_leaves_the_fit_as_it_was(fit, stream):
    rows = stream[0][2000:2100].assign(user="newcomer")
    before = fit.update(rows).predict(rows)
    for bad, message in ((rows.drop(columns="dwell"), "'dwell'"), (rows.assign(clicked="maybe"), "'maybe'")):
        with pytest.raises(pmr.InputError, match=message):
            fit.update(bad)
    pd.testing.assert_frame_equal(fit.update(rows).predict(rows), before)


def test_updates_match_one_fit_as_users_outgrow_the_joint_gaussian():
    clicks = simulate(rows=20_000, users=400)
    test, train = clicks[:5000], clicks[5000:].sort_values("user")
    fit = online(train[:1500])
    for start in range(1500, 15_000, 1500):
        fit = fit.update(train[start : start + 1500])
    assert "too many levels in user.effect, user:discount.effect" in fit.diagnostics.problems[0]
    assert fit.evaluate(test).log_loss < online(train).evaluate(test).log_loss + 0.005


def test_forgetting_follows_drift(stream):
    clicks = stream[0]
    drifted = clicks.assign(cart=~clicks.cart)
    slopes = []
    for forget in (0, 0.5):
        fit = online(clicks, forget=forget)
        for start in range(0, 3000, 500):
            fit = fit.update(drifted[start : start + 500])
        slopes.append(fit.draws["cart.slope"].mean())
    assert slopes[1] < -0.6 and slopes[0] > -0.3


def test_a_long_parquet_file_sorted_by_its_target(tmp_path, monkeypatch):
    clicks, truth = simulate_with_truth(rows=25_000, users=250)
    clicks[5000:].sort_values("clicked").to_parquet(tmp_path / "clicks.parquet")
    monkeypatch.setattr(batches, "MOST_ROWS", 10_000)
    monkeypatch.setattr(scenario, "SELECTION_ROWS", 2000)
    monkeypatch.setattr(scenario, "_BATCH_ROWS", 4000)
    problem = pmr.scenario("ctr", tmp_path / "clicks.parquet", **PERSONAL)
    best = log_loss(clicks.clicked[:5000], truth.probability[:5000])
    fit = pmr.fit(problem)
    assert fit.evaluate(clicks[:5000]).log_loss < best + 0.015
    assert len(fit.predict(tmp_path / "clicks.parquet")) == 20_000
    train, test = problem.scenario.split(problem.data, 0.2, 0)
    assert train.load("time").time.max() < test.load("time").time.min() and len(test) == 4000
    with pytest.raises(pmr.InputError, match="read in batches"):
        pmr.fit(problem, "nuts")


def test_segments_find_the_bargain_hunters():
    clicks, truth = simulate_with_truth(rows=3000, users=30)
    problem = pmr.scenario("ctr", clicks, segments=2, terms="linear", **PERSONAL)
    fit = pmr.fit(problem, "gumbel")
    found = fit.scenario.memberships(fit.posterior).segment_0 > 0.5
    assert (found == truth.bargain_hunter.groupby(clicks.user).first()).mean() > 0.85


def test_rare_clicks_are_predicted_at_their_rate():
    random = np.random.default_rng(0)
    user = random.integers(1000, size=40_000)
    clicks = pd.DataFrame({"user": user, "clicked": random.binomial(1, expit(random.normal(-5, 1, 1000))[user])})
    for rows in (clicks, clicks[:400].assign(clicked=np.arange(400) == 0)):
        fit = online(rows, slopes=[], time=None)
        assert fit.predict(rows)["mean"].sum() == pytest.approx(rows.clicked.sum(), rel=0.03, abs=0.5)


def test_one_class_is_refused(stream):
    with pytest.raises(pmr.InputError, match="only one class"):
        online(stream[0].assign(clicked="no"))


def test_online_shoppers(real_data):
    visits = pd.read_csv(real_data / "ctr/online_shoppers/online_shoppers_intention.csv.gz")
    test, codes = visits.index % 5 == 4, ["OperatingSystems", "Browser", "Region", "TrafficType"]
    problem = pmr.scenario("ctr", visits[~test], target="Revenue", categorical=codes)
    scores = pmr.fit(problem, "online").evaluate(visits[test])
    assert scores.auc >= 0.92 and scores.log_loss <= 0.245 and scores.calibration_error <= 0.02


def test_twenty_updates_on_movielens(real_data):
    ratings = pd.read_csv(real_data / "recsys/ml-latest-small/ratings.csv.gz")
    clicks = ratings.assign(clicked=ratings.pop("rating") >= 4)
    test, train = clicks[clicks.index % 5 == 4], clicks[clicks.index % 5 < 4].sort_values("timestamp")
    options = {"groups": ["userId", "movieId"], "slopes": [], "time": "timestamp"}
    first, *later = (train.iloc[rows] for rows in np.array_split(np.arange(len(train)), 21))
    fit, losses = online(first, **options), []
    for batch in later:
        losses.append(fit.evaluate(batch).log_loss)
        fit = fit.update(batch)
    rate = pd.concat(later).clicked.mean()
    assert np.mean(losses) < log_loss(pd.concat(later).clicked, rate) - 0.03
    assert fit.evaluate(test).log_loss <= online(train, **options).evaluate(test).log_loss + 0.005


def test_columns_that_give_the_click_away_are_named():
    stream = simulate(rows=1000)
    copies = {
        "outcome": np.where(stream.clicked, "bought", "left"),
        "skipped": 1 - stream.clicked,
        "spent": stream.clicked * stream.dwell,
        "delivery_days": stream.latency.where(stream.clicked == 1),
    }
    notes = pmr.fit(pmr.scenario("ctr", stream.assign(**copies), terms="linear"), "online").diagnostics.notes
    assert {note.split()[1] for note in notes if "gives the target away" in note} == set(copies)
