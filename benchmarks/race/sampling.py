"""The NUTS race: the least effective sample size a second."""

import shutil

import pandas as pd

from benchmarks.race import cases, programs, quantities
from benchmarks.race.heats import Row, heat
from benchmarks.race.results import Results

_ONE_SEED_OVER, _NO_REPEAT_OVER, _LONG_RUN_UNDER = 10, 30, 2  # seconds
_LONG_RUN = 40_000  # draws
_SHORT = {"gp_1000": 100}  # NumPyro's warm-up and draws a chain, where its usual run would only reach the cap


def entrants(name: str) -> list[str]:
    if name in cases.IN_STAN:
        return ["pyrometer", "cmdstan", "nutpie", *["nutpie-low-rank"] * (name in cases.TABLES)]
    return ["pyrometer", "numpyro"] if name in cases.KINDS else []


def race(name: str, system: str, results: Results, seeds: int) -> None:
    """A first fit, repeats, and for a quick model a long run. Only pyrometer needs a heat for each clock."""
    given = _given(name, system, results)

    def run(stage: str, seed: int, draws: int | None = None) -> Row:
        def timed() -> Row:
            if stage == "first":
                shutil.rmtree(given["cache"], ignore_errors=True)
            row = heat(system, "nuts", results.cap, seed=seed, draws=draws, **given)
            if "fault" in row:
                return row
            path, draws_by_site = f"moments/{name}.{system}.{stage}.{seed}.csv", row.pop("draws")
            table = quantities.moments(name, draws_by_site)
            table.to_csv(results.place(path))
            chains, length = next(iter(draws_by_site.values())).shape[:2]
            figures = {"chains": chains, "length": length, "ess": table.ess.min(), "r_hat": table.r_hat.max()}
            return row | figures | {"moments": path}

        return results.once(name, system, stage, seed, timed)

    if system == "pyrometer" and ("fault" in (row := run("first", 0)) or row["seconds"] > _NO_REPEAT_OVER):
        return
    if "fault" in (row := run("repeat", 0)):
        return
    for seed in range(1, seeds if row["seconds"] < _ONE_SEED_OVER else 1):
        run("repeat", seed)
    if row["seconds"] - row.get("compiling", 0) < _LONG_RUN_UNDER:
        run("long", 100, _LONG_RUN // row["chains"])


def _given(name: str, system: str, results: Results) -> Row:
    """The arguments of the system's `nuts`. A Stan program is built here, once."""
    if system == "pyrometer":
        return {"problem": cases.problem(name), "cache": results.place("caches", name)}
    if system == "numpyro":
        return {"name": name, "arrays": cases.arrays(name), "length": _SHORT.get(name)}
    builder = system.split("-")[0]
    program = results.place(builder, name, "model.stan")

    def build() -> Row:
        shutil.rmtree(program.parent)
        results.place(builder, name, "model.stan").write_text(programs.source(name))
        return heat(builder, "build", 600, program=program)

    results.once(name, builder, "build", 0, build)
    given = {"program": program, "data": programs.data(name), "sites": quantities.parameters(name)}
    return given | ({"low_rank": True} if system == "nutpie-low-rank" else {})


def judged(name: str, results: Results) -> list[Row]:
    """The model's heats, each with its `discrepancy` if there is anything to hold it to.

    That is the published posterior, or else all the peers' other runs that mixed, pooled.
    """
    rows = [row for row in results.rows(model=name) if row["stage"] in ("first", "repeat", "long")]
    runs = [(row, pd.read_csv(results.place(row["moments"]), index_col=0)) for row in rows if "moments" in row]
    published = quantities.published_moments(name)
    for row, found in runs:
        others = [each for by, each in runs if by is not row and by["system"] != "pyrometer" and by["r_hat"] < 1.05]
        if published is not None or others:
            truth = quantities.pooled(others) if published is None else published
            row["discrepancy"] = quantities.discrepancy(found, truth)
    return rows
