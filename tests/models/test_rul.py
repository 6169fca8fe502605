import re
from inspect import getfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch

import pyrometer as pmr
from pyrometer.cli import main
from pyrometer.diagnostics.scores import auc
from pyrometer.models.rul.forecast import Forecast
from pyrometer.models.rul.model import CensoredWeibull, WeibullLSTM, weibull_lstm
from pyrometer.models.rul.simulate import pumps
from pyrometer.models.rul.weibulls import Weibulls

TABLE = pumps(0, 100, running=0.4)[0]
TEST, LIFE = pumps(1, 60)
ONE = TEST[TEST.unit == 1]


@pytest.fixture(scope="module")
def fit():
    return pmr.fit(pmr.scenario("rul", TABLE, failed="failed", members=1), pmr.SVI(steps=450))


def test_the_model_to_copy_is_the_one_fitted(fit):
    assert fit.problem.model is weibull_lstm
    assert all(isinstance(each, torch.nn.Module | torch.Tensor | float | None) for each in fit.problem.args)
    assert re.findall(r"pyrometer\S*", Path(getfile(weibull_lstm)).read_text()) == ["pyrometer.models.networks"]


def test_the_encoder_follows_the_fits_seed_and_its_device(monkeypatch, gpu):
    monkeypatch.setattr("pyrometer.models.rul.scenario.TRAINING", pmr.SVI(steps=3, batch_size=16, init_scale=0.01))
    table, contexts, run = TEST[TEST.unit <= 4], [], pmr.SVI.run
    first, again, other = (pmr.scenario("rul", table, last_layer=True, seed=seed).args[1] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    monkeypatch.setattr(pmr.SVI, "run", lambda *args: contexts.append(args[2]) or run(*args))
    problem = pmr.scenario("rul", table, last_layer=True, seed=1)
    assert torch.equal(pmr.fit(problem, pmr.SVI("map", steps=2), seed=2).problem.args[1], other)
    contexts.clear()
    pmr.fit(problem, pmr.SVI("map", steps=2), seed=1, device="cuda")
    assert [each.device.type for each in contexts] == ["cuda", "cuda"]


def test_survival_is_finite_far_in_the_tail():
    log_scale, log_shape, life = torch.zeros(2), torch.tensor(2.0).log(), torch.tensor(5.0)
    found = CensoredWeibull(log_scale, log_shape, torch.tensor([0.0, 1.0])).log_prob(life)
    torch.testing.assert_close(found, torch.tensor([-25, dist.Weibull(1.0, 2.0).log_prob(life)]))


@pytest.mark.parametrize("cap", [np.inf, 60])
def test_summary_matches_draws(cap):
    scale, shape = np.array([[40.0], [70.0]]), np.array([[2.0], [6.0]])
    draws = np.minimum(scale * np.random.default_rng(0).weibull(shape, (2, 200_000)) - 0.5, cap)
    wanted = [draws.mean(), draws.std(), draws.mean(1).std(), *np.quantile(draws, [0.1, 0.9])]
    np.testing.assert_allclose(Forecast(np.log(scale), np.log(shape), 0.5).summary(0.8, cap)[0], wanted, atol=0.2)


def test_unrolled_network_matches_the_fused_one():
    network, windows = WeibullLSTM(4), torch.randn(40, 6, 4)
    weights = {name: 0.3 * torch.randn(3, *each.shape) for name, each in network.named_parameters()}
    weibulls = Weibulls(network, weights, {})
    assert weibulls._unrolls
    torch.testing.assert_close(weibulls(windows[:5]), weibulls(windows)[:, :5])


def test_running_units_do_not_shorten_life(fit):
    predicted = fit.predict(TEST)
    errors = (predicted["mean"] - LIFE).groupby(TEST.unit).mean()
    assert errors.mean() > -3 * errors.std() / 30**0.5  # the error of 60 training lives and 60 test ones
    assert 0.82 < LIFE.between(predicted.lower, predicted.upper).mean() < 0.98
    assert (predicted.epistemic_sd > 0).all() and (predicted.epistemic_sd < predicted.sd).all()
    assert fit.evaluate(TEST.assign(failed=True)).rmse < 0.6 * LIFE.std()


def test_verdict_says_it_is_unchecked_and_reports_calibration(fit):
    assert "could not be checked" in fit.diagnostics.problems[0]
    assert 0.75 < fit.diagnostics.figures["held_out_coverage"] <= 1
    assert "Found 2 operating conditions, by load." in fit.diagnostics.notes
    assert "Left out voltage: it is constant." in fit.diagnostics.notes


def test_a_row_depends_only_on_its_units_past(fit):
    gappy = TEST[TEST.unit <= 3].sample(frac=0.7, random_state=0)
    gappy.loc[gappy.index[::9], "flow"] = np.nan
    whole = fit.predict(gappy[gappy.columns[::-1]])
    assert whole.index.equals(gappy.index) and np.isfinite(whole).all(axis=None)
    for last in (gappy.cycle[gappy.unit == 2].min(), 40):
        past = gappy[(gappy.unit == 2) & (gappy.cycle <= last)].sort_index()
        pd.testing.assert_frame_equal(fit.predict(past), whole.loc[past.index], rtol=1e-3)


def test_units_met_late_in_life_are_still_read(fit):
    late = TEST[LIFE.between(10, 25)]
    assert abs(fit.predict(late)["mean"][LIFE == 10].mean() - 10) < 8


def test_survival_agrees_with_the_interval(fit):
    curves, last = pmr.survival(fit, ONE), fit.predict(ONE).iloc[50]
    assert (np.diff(curves) <= 0).all()
    np.testing.assert_allclose(pmr.survival(fit, ONE, [last.lower, last.upper]).iloc[50], [0.95, 0.05], atol=1e-3)


@pytest.mark.parametrize("kind", ["stuck", "spiking", "drifting"])
def test_alerts_find_and_name_a_faulty_sensor(fit, kind):
    since = 30 - LIFE
    sd = TEST.groupby(TEST.load > 75).flow.transform("std")
    faulty = {
        "stuck": TEST.flow.where(since <= 0).ffill(),
        "spiking": TEST.flow + 5 * sd * (TEST.cycle % 7 == 0),
        "drifting": TEST.flow + 3 * sd * since / 30,
    }[kind]
    sound, broken = (
        pmr.alerts(fit, each, latest=True) for each in (TEST, TEST.assign(flow=TEST.flow.mask(since > 0, faulty)))
    )
    assert auc(np.repeat([0, 1], 60), np.concatenate([sound.novelty, broken.novelty])) > 0.9
    assert broken.reason.str.startswith("flow is").mean() > 0.7


def test_alerts_keep_to_their_rate_and_warn_of_failure(fit):
    found = pmr.alerts(fit, TEST, within=15, false_alarms=0.05)
    assert 0.02 < found.novel.mean() < 0.12  # alarms come in runs, so 60 units measure the rate roughly
    assert found.failing[LIFE < 5].mean() > 0.9 and found.failing[LIFE > 40].mean() < 0.01
    assert pmr.alerts(fit, ONE.assign(load=75.0)).reason.eq("unknown operating condition").all()


def test_saved_fit_predicts_the_same_from_the_command_line(fit, tmp_path):
    fit.save(tmp_path / "fit")
    ONE.to_csv(tmp_path / "rows.csv", index=False)
    assert main(["predict", str(tmp_path / "fit"), str(tmp_path / "rows.csv"), "--out", str(tmp_path / "o.csv")]) == 0
    np.testing.assert_allclose(pd.read_csv(tmp_path / "o.csv")["mean"], fit.predict(ONE)["mean"], rtol=1e-9)
    pd.testing.assert_frame_equal(pmr.alerts(pmr.load(tmp_path / "fit"), ONE), pmr.alerts(fit, ONE))


def test_lives_beyond_the_cap_are_censored():
    *_, life, failed, _, _ = pmr.scenario("rul", TEST, cap=50).args
    assert failed.sum() == (LIFE < 50).sum() and (life[failed == 0] == life.max()).all()


def test_columns_made_from_the_failure_are_left_out():
    leaky = TEST.assign(rul=LIFE.clip(upper=60), soon=LIFE < 20, ends=LIFE + TEST.cycle)
    leaky["used"] = (TEST.cycle / leaky.ends).round(2)
    leaky["stage"] = np.where(LIFE < 20, "critical", "fine")
    leaky["countdown"] = LIFE + 3 * TEST.unit
    unused = pmr.scenario("rul", leaky).scenario.learned.sensors.unused
    assert set(unused) == {"voltage", *leaky.columns.difference(TEST.columns)}


def test_a_test_table_must_say_what_the_training_table_said():
    scenario = pmr.scenario("rul", TEST.assign(remaining_life=LIFE)).scenario
    assert np.isnan(scenario.outcomes(ONE)).all()
    with pytest.raises(pmr.InputError, match="Unknown column 'remaining_life'"):
        scenario.score(None, ONE)


def test_the_setting_is_found_wherever_its_column_is():
    encoding = pmr.scenario("rul", TEST[TEST.columns[::-1]]).scenario.learned
    assert [encoding.sensors.names[index] for index in encoding.conditions.settings] == ["load"]


def test_dates_give_the_windows_that_cycles_do():
    dated = TEST.assign(cycle=pd.Timestamp("2024-01-01") + pd.to_timedelta(TEST.cycle + 3 * TEST.unit, "D"))
    counted = pmr.scenario("rul", TEST.assign(cycle=TEST.cycle - 1))
    torch.testing.assert_close(pmr.scenario("rul", dated).args[1:5], counted.args[1:5])


def test_last_layer_is_sampled_and_saved(tmp_path, monkeypatch):
    monkeypatch.setattr("pyrometer.models.rul.scenario.TRAINING", pmr.SVI(steps=60, rate=0.01, batch_size=64))
    fit = pmr.fit(pmr.scenario("rul", TEST[TEST.unit <= 15], last_layer=True), "nuts")
    assert fit.diagnostics.ok
    fit.save(tmp_path / "fit")
    pd.testing.assert_frame_equal(pmr.load(tmp_path / "fit").predict(ONE), fit.predict(ONE))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (pd.concat([TEST, TEST[4:5]]), {}, "Unit '1' has cycle 5 twice"),
        (TEST.assign(failed=False), {}, "of which 0 fail"),
        (TEST.assign(failed=TEST.cycle == 9), {"failed": "failed"}, "after its unit has failed"),
        (TEST.assign(left=LIFE - 1), {"target": "left"}, "cannot be negative"),
        (TEST, {"cap": 0}, "cap must be"),
        (TEST.rename(columns={"cycle": "day"}), {}, "with time="),
    ],
)
def test_bad_input(table, options, message):
    with pytest.raises(pmr.InputError, match=message):
        pmr.scenario("rul", table, **options)


def test_samplers_are_pointed_to_the_last_layer(fit):
    with pytest.raises(pmr.Unsupported, match="last_layer=True"):
        pmr.fit(fit.problem, "nuts")


def test_cmapss_files(real_data, tmp_path):
    scenario = pmr.scenario("rul", real_data / "rul/cmapss/train_FD002.txt.gz", cap=125).scenario
    assert len(scenario.learned.conditions.mean) == 6
    assert "sensor_1" not in scenario.learned.names
    test = scenario.read(real_data / "rul/cmapss/test_FD001.txt.gz")
    assert test.groupby("unit").remaining_life.last()[:2].tolist() == [112, 98]
    (tmp_path / "train_FD009.txt").write_text("1 1 0.5\n")
    with pytest.raises(pmr.InputError, match="3 cells"):
        scenario.read(tmp_path / "train_FD009.txt")
