"""The VI race: seconds until the ELBO is near the best that the family reaches."""

import numpy as np
import torch

from benchmarks.race import cases
from benchmarks.race.heats import heat
from pyrometer.inference.method import Context
from pyrometer.inference.target import Target, space_of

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
    """Yields a row for each run on this model. The best ELBO is the best that any of our runs reached."""
    problem = cases.problem(name)
    arrays, score = cases.arrays(name, problem), Evaluator(problem)
    for family in FAMILIES:
        label = {"race": family, "model": name, "stage": "warm"}
        if settings.warm_up:
            _ours(settings, name, problem, family, 0, score)
        runs = [_ours(settings, name, problem, family, seed, score) for seed in range(settings.seeds)]
        goal = max(elbo for curve, _ in runs for _, elbo in curve) - score.margin
        for seed, (curve, costs) in enumerate(runs):
            seconds = next((seconds for seconds, elbo in curve if elbo >= goal), settings.vi_cap)
            yield label | {"system": "pyrometer", "variant": "default", "seed": seed, "seconds": seconds, **costs}
        for system, given in [("numpyro", arrays), ("pyro", problem)][: 1 if name == "garch" else 2]:

            def run(rate, seed, cap, system=system, given=given, family=family, goal=goal):
                steps = heat(settings.cache, system, "vi", (name, given, family, rate, seed), cap)
                return next((s for s, value, done in steps if not done and s < cap and score(*value) >= goal), cap)

            best, rate = settings.vi_cap, None
            for candidate in RATES:  # a later rate is stopped as soon as it cannot win
                if settings.warm_up and system == "numpyro":
                    next(heat(settings.cache, system, "vi", (name, given, family, candidate, 0), 60), None)
                seconds = run(candidate, 0, best)
                best, rate = (seconds, candidate) if seconds < best else (best, rate)
            later = (
                [run(rate, seed, settings.vi_cap) for seed in range(1, settings.seeds)]
                if rate and system != "pyro"
                else []
            )
            for seed, seconds in enumerate([best, *later]):
                yield label | {"system": system, "variant": str(rate), "seed": seed, "seconds": seconds}


def _ours(settings, name, problem, family, seed, score):
    """(seconds, ELBO) at the first five checkpoints and the last, and the costs of the whole fit."""
    *steps, (_, ((fitting, checking), paused), _) = heat(
        settings.cache, "pyrometer", "vi", (name, problem, family, 0, seed), 600
    )
    curve = [(seconds, score(*value)) for seconds, value, _ in [*steps[:5], steps[-1]]]
    return curve, {"fit_seconds": fitting - paused, "check_seconds": checking}
