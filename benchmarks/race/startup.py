"""Fixed costs: a small fit as a whole process, and the set-up of a long loop."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.race import cases
from benchmarks.race.heats import Row, heat
from benchmarks.race.results import Results

_SMALL_FIT = """
import pyro, pyro.distributions as dist, torch
import pyrometer as pmr

def model(y, sigma):
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(y)):
        pyro.sample("y", dist.Normal(mu + tau * pyro.sample("z", dist.Normal(0.0, 1.0)), sigma), obs=y)

y, sigma = torch.tensor([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])
pmr.fit(pmr.Problem(model, y, sigma), "nuts").draws
"""


def _process(code: str, cache: Path) -> Row:
    began = perf_counter()
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"PYROMETER_CACHE": str(cache)})
    return {"seconds": perf_counter() - began}


def race(results: Results) -> None:
    """The first of four small fits fills the cache. The loop's cache is cold."""
    for run in range(4):
        for stage, code in {"imports": "import torch, pyro", "small fit": _SMALL_FIT}.items():
            results.once("startup", "pyrometer", stage, run, partial(_process, code, results.place("caches", "small")))
    with TemporaryDirectory() as empty:
        loop = partial(heat, "pyrometer", "set_up", results.cap, problem=cases.problem("long_loop"), cache=Path(empty))
        results.once("startup", "pyrometer", "long loop", 0, loop)
