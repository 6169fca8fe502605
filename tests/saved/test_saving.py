import json
import pickle
import subprocess
import sys
import zipfile
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from pandas.testing import assert_frame_equal, assert_series_equal
from pyro.infer.autoguide import AutoNormal
from scipy import stats

import pyrometer as pmr
from pyrometer.api import ALL_METHODS
from pyrometer.data.archive import read_archive, write_archive
from pyrometer.inference.workflow.memory import Memory
from pyrometer.models import SCENARIOS
from tests import zoo
from tests.saved import remake, small
from tests.saved.remake import FOLDER
from tests.saved.small import SMALL, answer, fitted

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("saved") / "a.fit"


def reloaded(fit, path, **code):
    fit.save(path)
    loaded = pmr.load(path, **code)
    assert loaded.problem is None
    assert repr(loaded.diagnostics) == repr(fit.diagnostics)
    assert loaded.method.name == fit.method.name
    np.testing.assert_equal(dict(loaded.draws), dict(fit.draws))
    return loaded


@pytest.mark.parametrize("name", SCENARIOS)
def test_every_scenario_answers_the_same_after_loading(name, path):
    fit, rows = fitted(name), SMALL[name].data(1)
    loaded = reloaded(fit, path)
    assert_frame_equal(answer(name, loaded), answer(name, fit), check_exact=True)
    assert np.isfinite(answer(name, loaded)["mean"]).all()
    if name not in ("bimodal", "fault_diagnosis"):
        assert_series_equal(loaded.evaluate(rows), fit.evaluate(rows), check_exact=True)
    if SMALL[name].updates:
        updated = reloaded(loaded.update(rows), path)
        assert_frame_equal(answer(name, updated), answer(name, fit.update(rows)), check_exact=True)
        assert not answer(name, updated).equals(answer(name, fit))
    elif rows is not None:
        with pytest.raises(pmr.Unsupported, match="cannot be updated"):
            loaded.update(rows)


def coins(y):
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Bernoulli(0.4))
        pyro.sample("y", dist.Normal(z, 1.0), obs=y)


@pytest.mark.parametrize("name", [name for name in ALL_METHODS if name != "online"])
def test_every_method_predicts_the_same_once_given_its_model(name, path):
    method = ALL_METHODS[name]()
    if isinstance(method, pmr.SVI):
        method = pmr.SVI(name, steps=20, check=False)
    elif name not in ("auto", "exact"):
        method = type(method)(chains=2, draws=20, warmup=20)
    model = coins if name in ("exact", "gibbs", "gumbel") else zoo.rows_model
    fit, new = pmr.fit(pmr.Problem(model, torch.linspace(-1, 2, 4)), method), torch.linspace(3, 4, 3)
    loaded = reloaded(fit, path, model=model)
    assert loaded.method == fit.method
    assert_frame_equal(loaded.summary(), fit.summary())
    np.testing.assert_equal(loaded.predict(*fit.problem.args), fit.predict(*fit.problem.args))
    np.testing.assert_equal(*(each.predict(new) for each in (loaded, fit)))


def test_a_new_process_predicts_and_updates(tmp_path):
    fit = fitted("ctr")
    fit.save(tmp_path / "a.fit")
    SMALL["ctr"].data(1).to_csv(tmp_path / "new.csv", index=False)
    script = "import pyrometer as p; p.load('a.fit').update('new.csv').predict('new.csv').to_csv('out.csv')"
    prelude = f"import sys; sys.path[:0] = {sys.path!r}; "
    subprocess.run([sys.executable, "-c", prelude + script], cwd=tmp_path, check=True)
    expected = fit.update(tmp_path / "new.csv").predict(tmp_path / "new.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv", index_col=0), expected, rtol=1e-9)


def test_a_file_of_an_own_model_knows_its_rows():
    fit = pmr.load(FOLDER.with_name("format_2") / "own_model.fit", model=remake.own_model)
    assert fit.predict(remake.X)["y"].mean((0, 1)) == pytest.approx(remake.Y.numpy(), abs=0.1)
    assert fit.predict(remake.X + 50)["y"].std((0, 1)) == pytest.approx([3] * 3, rel=0.3)
    assert "other" not in fit.diagnostics.codes


def test_a_file_with_no_digests_asks_only_about_its_rows():
    fit = pmr.load(FOLDER.with_name("format_2") / "own_model.fit", model=remake.own_model)
    old = replace(fit, memory=Memory())
    np.testing.assert_equal(old.predict(remake.X[:2] + 50), fit.predict(remake.X[:2] + 50))
    np.testing.assert_equal(old.predictive(same=["rows"])(remake.X), fit.predict(remake.X))
    with pytest.raises(pmr.InputError, match="no record of the inputs"):
        old.predict(remake.X)


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize("name", SCENARIOS)
def test_files_of_every_format_still_open(name, number):
    folder = FOLDER.with_name(f"format_{number}")
    fit, expected = pmr.load(folder / f"{name}.fit"), pd.read_csv(folder / f"{name}.csv", index_col=0)
    rows = folder / f"{name}.rows.csv"
    found = fit.predict(rows) if rows.exists() else answer(name, fit).head(20)
    np.testing.assert_allclose(found.select_dtypes("number"), expected.select_dtypes("number"), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("name", [*SCENARIOS, "ctr_updated", "own_model"])
def test_a_releases_own_fits_give_their_recorded_numbers(name, real_data):
    folder = real_data.parent / "saved_fits" / "0151b39"
    if not folder.is_dir():
        pytest.skip("there are no saved fits beside PYROMETER_DATA")
    fit, summary = pmr.load(folder / f"{name}.fit"), pd.read_csv(folder / f"{name}.summary.csv", index_col=0)
    sites = [site for site in fit.draws if any(label.startswith(site) for label in summary.index)]
    np.testing.assert_allclose(fit.summary(sites).loc[summary.index, summary.columns], summary, rtol=1e-4, atol=1e-9)
    if (rows := folder / f"{name}.rows.csv").exists():
        expected = pd.read_csv(folder / f"{name}.predicted.csv", index_col=0)
        np.testing.assert_allclose(fit.predict(rows).head(len(expected)), expected, rtol=1e-4, atol=1e-9)


def test_a_file_does_not_grow_with_the_rows(path):
    sizes = []
    for rows in (400, 4000):
        pmr.fit(pmr.scenario("house_prices", small.sales(0, rows), terms="linear"), "online").save(path)
        sizes.append(path.stat().st_size)
    assert sizes[1] < sizes[0] + 100


@dataclass(frozen=True)
class Mine:
    name: str = "mine"

    def run(self, problem, context):
        return pmr.SVI("laplace", check=False).run(problem, context)


def with_a_parameter(x, y=None):
    shift = pyro.param("shift", torch.tensor(0.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(shift + slope * x, 0.3), obs=y)


def own_guide(x, y=None):
    pyro.sample("slope", dist.Normal(pyro.param("loc", torch.tensor(0.0)), 0.1))


@pytest.mark.parametrize("method", [pmr.SVI(own_guide, check=False), pmr.SVI(AutoNormal, check=False), Mine()])
def test_own_code_is_left_out_and_the_rest_is_kept(method, path):
    x = torch.linspace(-1, 1, 20)
    fit = pmr.fit(pmr.Problem(with_a_parameter, x, 5 + x), method)
    with pytest.raises(pmr.InputError, match="give it the model again"):
        reloaded(fit, path).predict(x)
    predicted = pmr.load(path, model=with_a_parameter).predict(x[:3])
    np.testing.assert_equal(predicted, fit.predict(x[:3]))
    assert predicted["y"].mean() == pytest.approx(5 + x[:3].mean().item(), abs=0.3)


def test_options_of_any_collection_and_priors_are_kept(path):
    table = small.customers(0, 60).assign(id=range(60))
    problem = pmr.scenario("segments", table, ignore=table.columns[-1:], priors={"means": dist.StudentT(4, 0, 2)})
    scenario = reloaded(pmr.fit(problem, pmr.SVI(steps=5, check=False)), path).scenario
    assert list(scenario.ignore) == ["id"]
    assert (scenario.priors["means"].df, scenario.priors["means"].scale) == (4, 2)


keys = st.text() | st.integers() | st.sampled_from(["array", "tensor", "record", "dict"])
leaves = st.none() | st.booleans() | st.floats() | keys
leaves |= arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
trees = st.recursive(leaves, lambda t: st.lists(t) | st.lists(t).map(tuple) | st.dictionaries(keys, t), max_leaves=8)


@seeded
@given(tree=trees)
def test_any_tree_comes_back_as_it_was(tree, path):
    write_archive(path, "tree", tree)
    with np.printoptions(floatmode="unique"):
        assert repr(read_archive(path, "tree")) == repr(tree)


@seeded
@given(where=st.floats(0, 1, exclude_max=True), change=st.integers(0, 255))
def test_a_cut_or_changed_file_is_refused_or_unharmed(where, change, path):
    original = FOLDER / "retention.fit"
    content = bytearray(original.read_bytes())
    place = int(where * len(content))
    path.write_bytes(content[:place])
    with pytest.raises(pmr.InputError, match="cut off"):
        pmr.load(path)
    content[place] ^= change
    path.write_bytes(content)
    try:
        loaded = pmr.load(path)
    except pmr.InputError:
        return
    np.testing.assert_equal(loaded.draws, pmr.load(original).draws)


def test_foreign_and_newer_files_get_a_clear_error(path):
    def refused(message):
        with pytest.raises(pmr.InputError, match=message):
            pmr.load(path)

    path.write_bytes(pickle.dumps({"loc": 1}))
    refused("not a fit saved by pyrometer")
    torch.save({"loc": torch.ones(2)}, path)
    refused("not a fit saved by pyrometer")
    write_archive(path, "checkpoint", {})
    refused("holds a checkpoint")
    write_archive(path, "fit", {})
    refused("does not hold all of a fit")
    manifest = {"pyrometer": "fit", "needs": "later", "arrays": 0, "tree": {"record": "later", "fields": {}}}
    for number, message in ((3, "format 3.*Upgrade"), (1, "'later', which is not known here")):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("manifest.json", json.dumps(manifest | {"format": number}))
        refused(message)
    path.unlink()
    refused("Cannot read")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "a.fit").write_text("old")
    monkeypatch.setattr(np, "save", full)
    with pytest.raises(pmr.InputError, match="No space left"):
        fitted("bimodal").save(path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_loo_from_arviz_matches_the_exact_one(path):
    x = torch.randn(40, 1, generator=torch.Generator().manual_seed(0))
    y = x[:, 0] + torch.randn(40, generator=torch.Generator().manual_seed(1))
    problem = pmr.Problem(zoo.regression_model, x, y)
    fit = pmr.fit(problem, "nuts")
    data = fit.to_arviz()
    import arviz

    precision = np.linalg.inv((x @ x.T + torch.eye(40)).double().numpy())
    exact = stats.norm.logpdf(precision @ y.numpy() / precision.diagonal(), 0, precision.diagonal() ** -0.5).sum()
    loo = arviz.loo(data)
    assert (loo.elpd_loo if arviz.__version__ < "1" else loo.elpd) == pytest.approx(exact, abs=0.15)
    assert "diverging" in data["sample_stats"]
    again = reloaded(fit, path).to_arviz(problem)
    np.testing.assert_equal(again["log_likelihood"]["y"].values, data["log_likelihood"]["y"].values)


@pytest.mark.parametrize("name", ["house_prices", "ctr", "retention", "segments", "gene_expression"])
def test_scenarios_give_a_log_likelihood_for_each_row(name):
    fit = fitted(name)
    (values, *_) = fit.to_arviz()["log_likelihood"].data_vars.values()
    assert values.shape[2] == len(fit.problem.data)
    assert np.isfinite(values).all()
