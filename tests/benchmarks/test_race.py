import numpy as np
import pytest

from benchmarks.race import cases, quantities, tables
from benchmarks.race.results import Results
from pyrometer.density.space import Space


@pytest.mark.parametrize("name", [name for name in cases.NAMES if name not in cases.TABLES])
def test_every_model_runs_on_its_data(real_data, name):
    problem = cases.problem(name)
    assert Space(problem.model, *problem.args).size


def test_a_heat_is_run_again_only_if_forgotten_or_given_longer(tmp_path):
    def once(system, cap, **row):
        return Results(tmp_path, cap).once("ark", system, "repeat", 0, lambda: row)["seconds"]

    assert [once("pyrometer", 10, seconds=1), once("pyrometer", 10, seconds=2)] == [1, 1]
    assert once("nutpie", 10, fault="capped", seconds=10) == 10
    assert [once("nutpie", 10, seconds=3), once("nutpie", 20, seconds=15)] == [10, 15]
    Results(tmp_path).forget(["ark"], ["pyrometer"])
    assert [once("pyrometer", 10, seconds=2), once("nutpie", 20, seconds=4)] == [2, 15]


@pytest.mark.parametrize(("shift", "stretch", "wrong"), [(0, 1, False), (0.2, 1, True), (0, 1.2, True)])
def test_a_run_is_wrong_only_beyond_monte_carlo_error(shift, stretch, wrong):
    rng = np.random.default_rng(0)

    def run(shift=0, stretch=1):
        draws = {site: rng.normal(shift, stretch, (4, 1000)) for site in ("amplitude", "length", "noise")}
        return quantities.moments("gp_200", draws)

    assert (quantities.discrepancy(run(shift, stretch), quantities.pooled([run(), run()])) > 1) == wrong


def test_compiling_is_on_the_first_clock_alone_and_bounds_stay_out_of_the_mean(tmp_path):
    results = Results(tmp_path)

    def record(name, system, stage, **row):
        results.once(name, system, stage, 0, lambda: {"ess": 1000, "after_warmup": 0.5, "cpu_seconds": 2} | row)

    for name in ("gp_200", "gp_1000"):
        record(name, "pyrometer", "first", seconds=2)
        record(name, "pyrometer", "repeat", seconds=1)
    record("gp_200", "numpyro", "repeat", seconds=10, compiling=7)
    record("gp_1000", "numpyro", "repeat", seconds=150, fault="capped")
    line = tables.nuts_line("gp_200", results)
    assert [line[f"× {clock}"] for clock in tables.CLOCKS] == pytest.approx([3, 5, 3])
    assert tables.nuts_line("gp_1000", results)["× repeat"] == "over 37.5"
    assert "**3** of 1 | **5** of 1" in tables.tables(results)["kinds"]
