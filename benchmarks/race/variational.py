"""The VI race: seconds until the ELBO is near the best that the family reaches."""

import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from benchmarks.race import cases
from benchmarks.race.heats import heat
from pyrometer.inference.method import Context
from pyrometer.inference.target.density import Target, space_of

FAMILIES = ("normal", "full_rank")
RATES = (0.01, 0.1, 0.001)


class Evaluator:
    """The ELBO of any system's Gaussian, in float64, on one fixed set of antithetic draws."""

    def __init__(self, problem):
        self.target = Target(space_of(problem, Context()), Context())
        self.target.starts(8)
        size = self.target.size
        half = torch.randn(
            max(size + 8, 512 if size < 100 else 0), size, generator=torch.Generator().manual_seed(0)
        ).double()
        half = torch.linalg.qr(half).Q * len(half) ** 0.5  # with exact second moments, a Gaussian target has no noise
        self.noise, self.margin = torch.cat([half, -half]), max(0.5, 0.01 * size)

    def __call__(self, places, loc, factor):
        loc, factor = torch.tensor(np.array(loc)).double(), torch.tensor(np.array(factor)).double()
        factor = factor.diag() if factor.ndim == 1 else factor
        order = np.concatenate([places[site] for site in self.target.space.spans])
        density = self.target((loc + self.noise @ factor.T)[:, order]).log_density.mean()
        return float((density + torch.linalg.slogdet(factor)[1]).nan_to_num(-torch.inf))


def race(name, settings):
    """Yields a row for each run on this model."""
    problem = cases.problem(name)
    given = {"pyrometer": problem, "numpyro": cases.arrays(name, problem), "pyro": problem}
    score, cap = Evaluator(problem), settings.vi_cap
    stage, families = ("cold", FAMILIES[:1]) if settings.cold else ("warm", FAMILIES)
    for family in families:

        def run(system, rate, seed, cap, family=family):
            cache = Path(tempfile.mkdtemp(dir=settings.cache)) if settings.cold else settings.cache
            return heat(cache, system, "vi", (name, given[system], family, rate, seed), cap)

        for system, rate in [("pyrometer", None), *(("numpyro", rate) for rate in RATES if settings.warm_up)]:
            list(islice(run(system, rate, 0, 600), 1 if rate else None))
        for system, rate, seed, row in _family(run, score, cap, settings.seeds, settings.pyro and name != "garch"):
            label = {"race": family, "model": name, "stage": stage, "system": system, "variant": str(rate)}
            yield label | {"seed": seed, "capped": row["seconds"] >= cap, **row}


def _family(run, score, cap, seeds, pyro):
    """Yields (system, rate, seed, figures). The best ELBO is that of our runs, or of NumPyro's in the whole cap."""

    def curve(steps):
        return ((seconds, score(*value)) for seconds, value, finished in steps if not finished)

    def reached(points, cap=cap):
        return next((min(seconds, cap) for seconds, elbo in points if elbo >= goal), cap)

    runs = [list(run("pyrometer", None, seed, 600)) for seed in range(seeds)]
    *ours, longest = (list(curve(steps)) for steps in [*runs, run("numpyro", RATES[0], 0, cap)])
    goal = max(elbo for points in [*ours, longest] for _, elbo in points) - score.margin
    for seed, (points, steps) in enumerate(zip(ours, runs, strict=True)):
        (fitting, checking), paused = steps[-1][1]
        costs = {"fit_seconds": fitting - paused, "check_seconds": checking}
        yield "pyrometer", "default", seed, {"seconds": reached(points), **costs}
    for system in ["numpyro", "pyro"][: 1 + pyro]:
        times = {RATES[0]: reached(longest)} if system == "numpyro" else {}
        for rate in RATES[len(times) :]:
            limit = min(times.values(), default=cap)  # a later rate is stopped as soon as it cannot win
            times[rate] = reached(curve(run(system, rate, 0, limit)), limit)
        rate = min(times, key=times.get)
        yield system, rate, 0, {"seconds": times[rate]}
        for seed in range(1, seeds if times[rate] < cap else 1):
            yield system, rate, seed, {"seconds": reached(curve(run(system, rate, seed, cap)))}
