"""What every scenario promises."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import pyrometer as pmr
from pyrometer.models import SCENARIOS
from pyrometer.models.gaussian import COLUMNS
from tests.saved.small import SMALL, answer, fitted

PREDICTING = [name for name in SCENARIOS if name not in ("bimodal", "fault_diagnosis")]


def refitted(name, seed):
    small = SMALL[name]
    return pmr.fit(pmr.scenario(name, small.data(0), **small.options), small.method, seed=seed)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_seed_repeats(name):
    draws = dict(fitted(name).draws)
    assert all(np.isfinite(each).all() for each in draws.values())
    np.testing.assert_equal(dict(refitted(name, 0).draws), draws)
    other = refitted(name, 1).draws
    assert any(not np.array_equal(other[site], draws[site]) for site in draws)


@pytest.mark.parametrize("name", PREDICTING)
def test_predictions_have_the_columns_and_the_rows_own_index(name):
    rows = SMALL[name].data(1)
    if isinstance(rows, pd.DataFrame):
        rows = rows.set_axis([f"row {n}" for n in range(len(rows))])[::-1]
    predicted = fitted(name).predict(rows)
    assert np.isfinite(predicted[COLUMNS]).all(axis=None)
    assert (predicted.lower <= predicted.upper).all() and (predicted.epistemic_sd <= predicted.sd + 1e-9).all()
    if name == "tomography":
        assert len(predicted) == rows.images.size
    else:
        assert list(predicted.index) == ([each.name for each in rows] if name == "segmentation" else list(rows.index))


@pytest.mark.parametrize("name", [name for name in PREDICTING if name != "segments"])
def test_predict_never_reads_the_target(name):
    fit, rows = fitted(name), SMALL[name].data(1)
    if name == "tomography":
        blind = replace(rows, images=np.zeros_like(rows.images), truth=None)
    elif name == "segmentation":
        blind = [each._replace(mask=None) for each in rows]
    elif name == "rul":  # whose target is the time to a unit's last row, unless a column gives it
        blind, rows = rows, rows.assign(remaining_life=1.0, failed=False)
    else:
        blind = rows.drop(columns=fit.scenario.target)
    assert_frame_equal(fit.predict(blind), fit.predict(rows), check_exact=True)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_loaded_fit_has_the_same_method_and_answers(name, tmp_path):
    fit = fitted(name)
    fit.save(tmp_path / "fit")
    loaded = pmr.load(tmp_path / "fit")
    assert loaded.method == fit.method
    assert_frame_equal(answer(name, loaded), answer(name, fit), check_exact=True)


@pytest.mark.parametrize("name", SCENARIOS)
def test_adapting_twice_changes_nothing(name):
    scenario = fitted(name).scenario
    once = scenario.adapt(pmr.SVI("low_rank", steps=7))
    settings = getattr(once, "method", once)
    assert (settings.guide, settings.steps) == ("low_rank", 7)
    assert scenario.adapt(once) == once


@pytest.mark.parametrize("name", ["rul", "segmentation"])
def test_a_networks_fit_says_what_ran(name):
    fit = fitted(name)
    assert fit.method.description == "early-stopped ensemble of 1 normal"
    assert (fit.method.method.steps, fit.method.method.particles) == (SMALL[name].method.steps, 1)
    assert all(word in " ".join(fit.diagnostics.notes) for word in ("tempered", "early-stopped"))
    three = replace(fit.scenario, members=3)
    assert [three.adapt(pmr.SVI(guide)).members for guide in ("normal", "map")] == [3, 1]
