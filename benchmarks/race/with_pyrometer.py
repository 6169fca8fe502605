"""pyrometer with its defaults. Its diagnostics are on the clock."""

import os
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import pyrometer as pmr
from benchmarks.race import cases
from benchmarks.race.heats import Clock, Row


def _verdict(fit: pmr.Fit) -> Row:
    return {"codes": sorted(fit.diagnostics.codes), "tier": fit.tier}


def _noting_warm_up() -> list[float]:
    """A list that gains the time at which each warm-up ends."""
    start, warmed = pmr.NUTS.start, []

    def noted(*args: Any, **kwargs: Any) -> Any:
        chains = start(*args, **kwargs)
        warmed.append(perf_counter())
        return chains

    pmr.NUTS.start = noted
    return warmed


def nuts(clock: Clock, problem: pmr.Problem, cache: Path, seed: int, draws: int | None) -> Row:
    os.environ["PYROMETER_CACHE"] = str(cache)
    warmed = _noting_warm_up()
    with clock():
        began = perf_counter()
        fit = pmr.fit(problem, pmr.NUTS(draws=draws) if draws else "nuts", seed=seed)
        found, ended = dict(fit.draws), perf_counter()
    return {"draws": found, "after_warmup": (ended - warmed[0]) / (ended - began), **_verdict(fit)}


def set_up(clock: Clock, problem: pmr.Problem, cache: Path) -> Row:
    """A fit that stops after a few steps, and the seconds until it had made its first."""
    os.environ["PYROMETER_CACHE"] = str(cache)
    warmed = _noting_warm_up()
    with clock():
        began = perf_counter()
        fit = pmr.fit(problem, pmr.NUTS(warmup=4, draws=4, max_depth=1))
    return {"tier": fit.tier, "until_sampling": warmed[0] - began}


def vi(clock: Clock, problem: pmr.Problem, family: str, cache: Path) -> Row:
    """The fit to its own stop, and then its verdict."""
    os.environ["PYROMETER_CACHE"] = str(cache)
    with clock():
        fit = pmr.fit(problem, cases.own_guide(problem) if family == "own" else family)
    with fit.posterior.active():
        fitted = _params(fit) if family == "own" else _gaussian(fit.posterior.guide, family)
    return {"fitted": fitted, "checking": fit.check_seconds, **_verdict(fit)}


def _params(fit: pmr.Fit) -> dict[str, np.ndarray]:
    return {key.replace("$$$", "."): np.array(value) for key, value in fit.params.items()}


def _gaussian(guide: Any, family: str) -> dict[str, Any]:
    places = {site: np.arange(span.start, span.stop) for site, span in guide.space.spans.items()}
    if family == "normal":
        loc, factor = guide.loc, guide.scale
    else:
        fitted = guide.gaussian
        loc = fitted.mode(fitted.shift)
        factor = fitted.mode.whitening.forward((fitted.log_stretch.exp()[:, None] * fitted.unit_lower()).T).T
    return {"places": places, "loc": loc.numpy(force=True).copy(), "factor": factor.numpy(force=True).copy()}
