import numpy as np
import pandas as pd
import pyro
import pytest
import torch

import pyrometer as pmr
from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.diagnostics.holdout import review_against_baseline, review_calibration
from tests import zoo


@pytest.fixture(scope="module")
def houses():
    return pmr.compare("house_prices")


def test_the_table_has_a_row_for_each_method_and_the_baseline(houses):
    table = houses.table
    assert list(table.index) == ["normal", "full_rank", "nuts", "ridge"]
    assert table.ok.tolist() == [False, True, True, False]
    assert table.loc[["normal", "full_rank"], ["elbo", "k_hat", "mean_error", "sd_ratio_min"]].notna().all().all()
    assert table.r_hat["nuts"] <= 1.01
    assert table.rmse_log.max() < 1.05 * table.rmse_log.min()
    assert (table.seconds > 0).all()
    assert "sds are too small" in table.verdict["normal"]
    assert houses.best in ("full_rank", "nuts")
    assert f"Trust {houses.best}" in repr(houses)
    assert houses.distances()["normal"].max() > houses.distances()["full_rank"].max()


def test_compare_holds_rows_out_and_fit_does_not(houses):
    whole = pmr.scenario("house_prices").data
    assert len(houses.test) == pytest.approx(0.2 * len(whole), abs=1)
    assert len(houses.problem.data) + len(houses.test) == len(whole)
    given = pmr.compare("house_prices", ["laplace"], test=whole.head(7))
    assert (len(given.problem.data), len(given.test)) == (len(whole), 7)


def test_one_failing_method_is_a_row_and_the_others_run():
    def broken(*_, **__):
        raise ZeroDivisionError("oops")

    comparison = pmr.compare(zoo.mild_regression().problem, [pmr.SVI(broken), "gumbel", "full_rank"])
    assert comparison.table.verdict["broken"] == "failed: ZeroDivisionError: oops"
    assert "discrete latents" in comparison.table.verdict["gumbel"]
    assert list(comparison.fits) == ["full_rank"]
    assert comparison.table.ok.tolist() == [False, False, True]


def test_nuts_is_the_reference_only_if_it_passes():
    comparison = pmr.compare(zoo.mild_regression().problem, ["full_rank", pmr.NUTS(draws=10)])
    assert comparison.reference is None
    assert comparison.table.mean_error.isna().all()


def test_held_out_checks():
    uniform = np.random.default_rng(0).random(500)
    assert review_calibration(uniform).ok
    assert "miscalibrated" in review_calibration(np.clip(2 * uniform - 0.5, 0, 1)).problems[0]
    baseline = pd.Series({"auc": 0.9})
    assert review_against_baseline(pd.Series({"auc": 0.89}), baseline, "ridge", 1000).ok
    assert "worse than ridge" in review_against_baseline(pd.Series({"auc": 0.7}), baseline, "ridge", 1000).problems[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pmr.scenario("house_price"), "Did you mean 'house_prices'"),
        (lambda: pmr.scenario("house_prices", targt="price"), "Did you mean 'target'"),
        (lambda: pmr.fit("bimodal", "nutz"), "Did you mean 'nuts'"),
        (lambda: pmr.compare("bimodal", ["normal", "fullrank"]), "Did you mean 'full_rank'"),
        (lambda: pmr.fit("bimodal", engine="jax"), "Unknown engine"),
        (lambda: pmr.fit("bimodal", device="cuda:99"), "no such GPU"),
        (lambda: pmr.fit("bimodal", seed=-1), "seed must be"),
        (lambda: pmr.fit("bimodal", pmr.NUTS), "not a method"),
        (lambda: pmr.fit(zoo.nested_model), r"Problem\(model"),
        (lambda: pmr.compare("house_prices", test=20), "share"),
        (lambda: pmr.NUTS(chains=0), "chains must be"),
        (lambda: pmr.fit("bimodal", pmr.SVI("mixture", {"rank": 2})), "do not suit"),
        (lambda: pmr.scenario("bimodal", priors={"y": pyro.distributions.Normal(0.0, 1.0)}), "Unknown prior site"),
    ],
)
def test_mistakes_get_one_clear_error(call, message):
    with pytest.raises(pmr.InputError, match=message):
        call()


def test_progress_bars_show_only_when_wanted(capsys, monkeypatch):
    monkeypatch.setattr("pyrometer.inference.method.BAR_DELAY", 0)
    pmr.fit("bimodal", pmr.NUTS(draws=20))
    assert not capsys.readouterr().err
    pmr.fit("bimodal", pmr.NUTS(draws=20), progress=True)
    assert "NUTS draws" in capsys.readouterr().err


def test_workers_give_the_serial_results_and_survive_being_killed(tmp_path):
    problem, methods = zoo.mild_regression().problem, ["full_rank", zoo.DiesOnce(str(tmp_path / "died"))]
    spread = pmr.compare(problem, methods, seeds=[0, 1], workers=2)
    assert (tmp_path / "died").exists()
    serial = pmr.compare(problem, methods, seeds=[0, 1])
    assert len(spread.fits) == 4, spread.table.verdict
    for name, fit in serial.fits.items():
        np.testing.assert_array_equal(spread.fits[name].draws["beta"], fit.draws["beta"])
    assert spread.fits["full_rank (seed 1)"].predict(torch.eye(3))["y"].shape[-1] == 3


def test_diagnostics_print_their_problems_and_notes():
    text = repr(Diagnostics(("Too narrow.",), ("a and b are collinear.",), {"r_hat": 1.2}))
    assert text == "not ok (r_hat 1.2)\n  problem: Too narrow.\n  note: a and b are collinear."
