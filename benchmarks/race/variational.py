"""The VI race: pyrometer to its own stop, against NumPyro's quickest way to the same ELBO."""

import shutil
from functools import cache, partial
from itertools import product
from typing import NamedTuple

from benchmarks.race import cases
from benchmarks.race.elbo import GaussianElbo, OwnElbo
from benchmarks.race.heats import Row, heat
from benchmarks.race.results import Results


class Setting(NamedTuple):
    """Adam's rate at step t is rate / (1 + decay × t)."""

    particles: int
    rate: float
    decay: float
    start: str = ""


_SCHEDULES = [(0.1, 0.01), (0.01, 0.0)]
_AUTOMATIC = [Setting(n, *schedule, start) for n, schedule, start in product((1, 8), _SCHEDULES, ("median", "uniform"))]
_OWN = {
    "lda": [Setting(1, 0.3, 0.01), Setting(1, 0.1, 0.002), Setting(4, 0.3, 0.01)],
    "vae": [Setting(1, 0.01, 0.001), Setting(1, 0.003, 0.0), Setting(4, 0.01, 0.001)],
}
_AUTOMATIC_SECONDS, _OWN_SECONDS = 1.5, 15  # of steps, for each setting


def families(name: str) -> list[str]:
    return ["own"] if name in cases.GUIDED else ["normal", "full_rank"] if name in cases.AUTOGUIDED else []


def race(name: str, family: str, system: str, results: Results) -> None:
    """Run 0 has a cold cache. After it come pyrometer's repeat, or NumPyro's other settings."""
    problem, folder = cases.problem(name), results.place("caches", f"{name}.{family}.{system}")
    scorer = cache(partial(OwnElbo if family == "own" else GaussianElbo, problem))

    def ours() -> Row:
        row = heat(system, "vi", results.cap, problem=problem, family=family, cache=folder)
        return row if "fault" in row else {"elbo": scorer()(row.pop("fitted")), "latents": scorer().size} | row

    def theirs(setting: Setting) -> Row:
        arrays, seconds = cases.arrays(name), _OWN_SECONDS if family == "own" else _AUTOMATIC_SECONDS
        if name == "vae":  # both start from the same weights
            arrays += ({key: value.numpy() for key, value in problem.model.__self__.state_dict().items()},)
        given = {"name": name, "arrays": arrays, "family": family, "setting": setting, "seconds": seconds}
        row = heat(system, "vi", results.cap, cache=folder, **given)
        curve = [(at, scorer()(fitted)) for at, fitted in row.pop("checkpoints", [])]
        return row | {"setting": setting, "curve": curve}

    if not results.rows(model=name, system=system, stage=family):
        shutil.rmtree(folder, ignore_errors=True)
    runs = [ours] * 2 if system == "pyrometer" else [partial(theirs, each) for each in _OWN.get(name, _AUTOMATIC)]
    for number, run in enumerate(runs):
        if "fault" in results.once(name, system, family, number, run) and system == "pyrometer":
            return
