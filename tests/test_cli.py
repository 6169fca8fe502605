import subprocess
import sys

import pandas as pd
import pytest

import pyrometer as pmr
from pyrometer.cli import main
from pyrometer.data.tilts import write_mrc
from pyrometer.models import SCENARIOS


@pytest.fixture
def sales(tmp_path):
    pmr.scenario("house_prices").data.head(300).to_csv(tmp_path / "sales.csv", index=False)
    return str(tmp_path / "sales.csv")


def test_help_does_not_load_the_library():
    script = (
        "import sys; from pyrometer.cli import main; main(['--help']); print({'torch', 'pandas'} & set(sys.modules))"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "compare" in printed
    assert printed.endswith("set()\n")


def test_list_names_every_scenario_and_method(capsys):
    assert main(["list"]) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in [*SCENARIOS, "nuts", "mixture"])


@pytest.mark.parametrize("name", SCENARIOS)
def test_each_scenario_shows_its_options(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["compare", name, "--help"])
    assert f"options of {name}" in capsys.readouterr().out


def test_compare_prints_one_table(sales, capsys):
    options = ["--target", "price", "--categorical", "bedrooms", "--terms", "linear", "--methods", "normal,nuts"]
    assert main(["compare", "house_prices", *options, sales]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[1:4]] == ["normal", "nuts", "ridge"]
    assert lines[5].startswith("Trust")


def test_fit_then_predict(sales, tmp_path, capsys):
    saved, out = str(tmp_path / "houses.fit"), str(tmp_path / "out.csv")
    assert main(["fit", "house_prices", sales, "--target", "price", "--method", "full_rank", "--out", saved]) == 0
    assert "Fit of house_prices by full_rank" in capsys.readouterr().out
    assert main(["predict", saved, sales, "--level", "0.5", "--out", out]) == 0
    pd.testing.assert_frame_equal(pd.read_csv(out), pmr.load(saved).predict(sales, level=0.5))
    assert main(["predict", saved, sales]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 301


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("contrast", "Unknown command"),
        ("compare houses", "Unknown scenario"),
        ("compare", "required: scenario"),
        ("compare house_prices missing.csv --target price", "missing.csv"),
        ("compare house_prices {} --target cost", "cost"),
        ("compare house_prices {} --target price --methods nutz", "Did you mean 'nuts'"),
        ("compare house_prices {} --target price --test lots", "--test takes"),
        ("compare house_prices --rank 3", "Unrecognized"),
        ("fit house_prices {} --target price --out {}", "overwritten"),
        ("fit fault_diagnosis --cases {} --out {}", "overwritten"),
        ("fit tomography --density {} --out {}", "overwritten"),
        ("fit house_prices --out no/such/folder/fit", "folder does not exist"),
        ("predict {} {}", "not a fit saved by pyrometer"),
    ],
)
def test_an_error_is_one_message_and_a_failing_exit(words, message, sales, capsys):
    assert main(words.replace("{}", sales).split()) == 2
    printed = capsys.readouterr()
    assert not printed.out
    assert printed.err.count("\n") == 1
    assert message in printed.err


@pytest.mark.parametrize(
    "words",
    [
        "predict houses.fit ~/sales.csv --out ~/sales.csv",
        "predict houses.fit ~/sales.csv --out sales.csv",
        "predict houses.fit sales.csv --out link.csv",
        "predict ~/houses.fit sales.csv --out houses.fit",
        "fit house_prices ~/sales.csv --target price --out sales.csv",
        "compare house_prices --test ~/sales.csv --report sales.csv",
    ],
)
def test_an_input_is_not_overwritten_under_another_of_its_names(words, sales, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link.csv").symlink_to(sales)
    (tmp_path / "houses.fit").write_text("a fit")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(words.split()) == 2
    assert "overwritten" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_file_that_the_scenario_found_for_itself_is_not_overwritten(tmp_path, capsys):
    series = pmr.scenario("tomography").data
    write_mrc(tmp_path / "tilts.mrc", series.images, 1.0)
    angles, text = tmp_path / "tilts.tlt", "\n".join(map(str, series.angles))
    angles.write_text(text)
    assert main(["fit", "tomography", str(tmp_path / "tilts.mrc"), "--out", str(angles)]) == 2
    assert "overwritten" in capsys.readouterr().err
    assert angles.read_text() == text
