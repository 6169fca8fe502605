"""The NUTS race: the least effective sample size a second."""

import numpy as np

import pyrometer as pmr
from benchmarks.race import cases
from benchmarks.race.heats import heat
from benchmarks.reference_models import errors
from pyrometer.diagnostics.convergence import mixing

PEERS = [("numpyro", "diagonal"), ("numpyro", "dense"), ("nutpie", "diagonal"), ("nutpie", "low-rank")]
DRAWS, MOST_DRAWS = 4000, 16_000
LONGEST = 1200  # seconds, for a peer while no other has confirmed the reference


def race(name, settings):
    """Yields a row for each run on this model."""
    problem = cases.problem(name)
    arrays, truth = cases.arrays(name, problem), cases.reference(name)
    ours = ("pyrometer", "default")

    def run(entrant, seed, stage, cap=LONGEST):
        given = problem if entrant[0] in ("pyrometer", "pyro") else arrays
        row = {"race": "nuts", "model": name, "system": entrant[0], "variant": entrant[1], "seed": seed, "stage": stage}
        return row | _timed(settings.cache, entrant, name, given, seed, truth, cap)

    if truth is None:  # the reference is a long run of ours, which every peer's run is then held to
        truth = cases.moments(pmr.fit(problem, pmr.NUTS(draws=2500), seed=100).draws)
        truth = truth[~truth.index.str.endswith(".slope")]
    if settings.cold:
        yield from (run(entrant, 0, "cold") for entrant in [ours, *PEERS[::2]])
        return
    first, best = {}, 0.0
    for entrant in [ours, *reversed(PEERS)]:
        if settings.warm_up or entrant == ours:
            run(entrant, 0, "warm-up", cap=20)  # long enough to compile
        # A peer is stopped once not even independent draws would make it the best.
        first[entrant] = run(entrant, 0, "warm", min(settings.cap, max(DRAWS / best, 10)) if best else LONGEST)
        best = max(best, first[entrant].get("rate", 0)) if entrant != ours else 0.0
        yield first[entrant]
    for entrant, row in first.items():
        if entrant == ours or (row.get("rate", 0) > 0.7 * best and row["seconds"] < settings.cap):
            yield from (run(entrant, seed, "warm") for seed in range(1, settings.seeds))
    if settings.pyro and name not in cases.NOT_FOR_PYRO:
        yield run(("pyro", settings.pyro_cap), 0, "warm", settings.pyro_cap + 10) | {"variant": "jit"}


def _timed(cache, entrant, name, given, seed, truth, cap):
    """A peer whose R-hat is too high runs again with twice the draws, and only its last run is on the clock."""
    (system, variant), draws = entrant, DRAWS
    while True:
        seconds, (found, _), _ = next(
            heat(cache, system, "nuts", (name, given, variant, draws, seed), cap), (cap, (None, 0), 0)
        )
        if found is None:
            stopped = {"fault": f"over {cap:.0f} s", "rate_at_most": draws / cap}
            return {"seconds": seconds} | (stopped if seconds >= cap and system != "pyro" else {"fault": "no draws"})
        table = mixing(found)
        ess = float(table[["ess_bulk", "ess_tail"]].min().min())
        row = {"seconds": seconds, "ess": ess, "r_hat": float(table.r_hat.max())}
        if system == "pyro":  # its short chain is not held to the checks, which it could only fail
            return row | {"rate": ess / seconds}
        mean_error, sd_error = map(float, errors(found, truth))
        row |= {"mean_error": mean_error, "sd_error": sd_error}
        if row["r_hat"] <= 1.01:
            return row | ({"rate": ess / seconds} if np.max([mean_error, sd_error]) <= 0.15 else {"fault": "wrong"})
        if system == "pyrometer" or draws >= MOST_DRAWS or row["r_hat"] > 1.1 or 2 * seconds > cap:
            return row | {"fault": "unmixed"}
        draws *= 2
