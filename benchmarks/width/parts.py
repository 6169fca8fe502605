"""The benchmark's parts. This process never imports the library, since a child's peak memory starts at its parent's."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.width import cases
from pyrometer.models import SCENARIOS

_CALLS = "benchmarks.width.calls"
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    [
        _CALLS,
        "pyrometer.api",
        "pyrometer.report.page",
        "arviz_stats",
        "sklearn.ensemble",
        "sklearn.mixture",
        *(f"pyrometer.models.{place.partition(':')[0]}" for place in SCENARIOS.values()),
    ]
)


def megabytes(usage):
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _call(function, *args):
    return getattr(import_module(_CALLS), function)(*args)


def _fresh(function, *args):
    """A function of `calls`, in a new process that has done its imports and nothing else."""
    with ProcessPoolExecutor(1, _forks) as pool:
        return pool.submit(_call, function, *args).result()


def _at_each_size(case, measure):
    for size in (factor * case.size for factor in case.factors):
        yield from ({"size": size} | row for row in measure(size))


def _scenario(name):
    case = cases.SCENARIOS[name]
    return _at_each_size(case, lambda size: _fresh("scenario", name.partition(",")[0], case, size))


def _method(name):
    scenario, case = cases.METHODS[name]
    return _at_each_size(case, lambda size: _fresh("method", name, scenario, case, size))


def _command(*words):
    """The seconds and peak memory of a whole process."""
    began = perf_counter()
    with subprocess.Popen([sys.executable, "-m", "pyrometer", *words], stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"pyrometer {' '.join(words)} failed.")
    return perf_counter() - began, megabytes(usage)


def _commands(name):
    case, scenario = cases.COMMANDS[name], name.partition(",")[0]

    def measure(size):
        with TemporaryDirectory() as folder:
            data, flags = _fresh("written", case, size, folder)
            fit, page = f"{folder}/a.fit", f"{folder}/page.html"
            found = {"fit": _command("fit", scenario, *data, *flags, "--method", case.method, "--out", fit)}
            if scenario not in ("fault_diagnosis", "bimodal"):
                found["predict"] = _command("predict", fit, *data)
            if len(case.factors) > 1:
                found["compare"] = _command(
                    "compare", scenario, *data, *flags, "--methods", case.method, "--report", page
                )
        yield from ({"call": call, "value": seconds} for call, (seconds, _) in found.items())
        yield {"call": "peak", "value": max(peak for _, peak in found.values())}

    return _at_each_size(case, measure)


# Each part's function, which yields the rows of one name, and its names.
PARTS = {
    "scenarios": (_scenario, list(cases.SCENARIOS)),
    "methods": (_method, list(cases.METHODS)),
    "commands": (_commands, list(cases.COMMANDS)),
    "answers": (_fresh, ["top_ten", "many_genes", "many_columns", "many_categories"]),
    "leak": (_fresh, ["fifty_fits"]),
}
