"""Time and memory of every scenario's calls at two sizes a factor of ten apart, and a check for leaks.

    python benchmarks/width.py [SCENARIO ... | leak] [--no-cli]

Each size runs in a fresh process, after a warm-up. Memory is the process's peak so far. A line is
marked "!" if ten times the rows cost over 12 times the time or memory, or one answer takes over 5 ms.
"""

import argparse
import gc
import multiprocessing
import os
import resource
import subprocess
import sys
import timeit
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import pandas as pd

import pyrometer as pmr

# The smaller size, the data from the scenario's `simulate` module, and the scenario's options.
CASES = {
    "house_prices": (3000, lambda m, seed, n: m.simulate(seed, n), {}),
    "ctr": (3000, lambda m, seed, n: m.simulate(seed, n, 50), {"groups": "user", "time": "time"}),
    "credit_risk": (3000, lambda m, seed, n: m.simulate(seed, n), {}),
    "recommender": (5000, lambda m, seed, n: m.ratings(seed, n // 25, 300, n)[0], {}),
    "retention": (200, lambda m, seed, n: m.simulate(seed, n), {}),
    "segments": (1000, lambda m, seed, n: m.simulate(seed, n), {}),
    "gene_expression": (60, lambda m, seed, n: m.expression(seed, n, 200)[0], {}),
    "rul": (10, lambda m, seed, n: m.pumps(seed, n)[0], {}),
    "segmentation": (8, lambda m, seed, n: m.cells(seed, n), {}),
    "tomography": (11, lambda m, seed, n: m.tilt_series(m.vesicle(), m.np.linspace(-60, 60, n), seed=seed), {}),
    "fault_diagnosis": (1, lambda m, seed, n: None, {}),
    "bimodal": (1, None, {}),
}
QUICK = ("predict one row", "recommend")
MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10  # of ru_maxrss


def data_of(name, seed, size):
    make = CASES[name][1]
    return make and make(import_module(f"pyrometer.models.{name}.simulate"), seed, size)


def measure(name, size, cli):
    """By call, its seconds and the peak megabytes."""
    found, options = {}, CASES[name][2]

    def timed(call, work, repeat=1):
        results = []
        try:
            seconds = min(timeit.repeat(lambda: results.append(work()), number=1, repeat=repeat))
        except pmr.Unsupported:
            return None
        found[call] = seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MEGABYTE
        return results[0]

    def command(*words):
        began = perf_counter()
        child = subprocess.Popen([sys.executable, "-m", "pyrometer", *words], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0, words
        found[f"pyrometer {words[0]}"] = perf_counter() - began, usage.ru_maxrss / MEGABYTE

    data, new = data_of(name, 0, size), data_of(name, 1, size)
    with TemporaryDirectory() as folder:
        saved, table = (str(Path(folder, each)) for each in ("a.fit", "rows.csv"))
        # First, since a child's peak memory starts from its parent's.
        if cli and isinstance(data, pd.DataFrame):
            data.to_csv(table, index=False)
            command("fit", name, table, "--out", saved, *(f"--{key}={value}" for key, value in options.items()))
            command("predict", saved, table)
        pmr.fit("bimodal", "nuts")
        fit = timed("fit", lambda: pmr.fit(pmr.scenario(name, data, **options)))
        if new is not None:
            timed("predict", lambda: fit.predict(new))
            timed("update", lambda: fit.update(new))
        if isinstance(new, pd.DataFrame):
            one = new.head(1)
            timed("predict one row", lambda: fit.predict(one), 30)
        timed("recommend", lambda: pmr.recommend(fit, "u0"), 30)
        timed("save", lambda: fit.save(saved))
        timed("load", lambda: pmr.load(saved))
        comparison = timed("compare", lambda: pmr.compare(fit.problem, [fit.method]))
        timed("report", lambda: comparison.report(Path(folder, "page.html")))
    return found


def width(name, cli):
    size, runs = CASES[name][0], []
    for each in (size, 10 * size) if size > 1 else (size,):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            runs.append(pool.submit(measure, name, each, cli).result())
    print(f"\n{name}" + (f", at {size:,} and {10 * size:,}" if size > 1 else ", which has one size"))
    for call, (seconds, memory) in runs[0].items():
        later, more = runs[-1][call]
        over = later > 0.005 if call in QUICK else later > 12 * seconds or more > 12 * memory
        times = f"{seconds:9.4f} s {later:9.4f} s  ×{later / seconds:<5.1f}"
        print(f" {'!' if over else ' '} {call:<18}{times}{memory:7.0f} MB {more:6.0f} MB", flush=True)


def leak():
    """Live objects and peak memory over fifty fits, each on data of its own."""
    print("\nfifty fits")
    for seed in range(51):
        problem = pmr.scenario("house_prices", data_of("house_prices", seed, 300), terms="linear")
        pmr.fit(problem, ("nuts", "full_rank")[seed % 2], seed=seed).predict(problem.data)
        if seed % 10 == 0:
            gc.collect()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MEGABYTE
            print(f"   after {seed:2}: {len(gc.get_objects()):,} objects, peak {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*CASES, "leak"])
    parser.add_argument("--no-cli", action="store_true")
    args = parser.parse_args()
    for name in args.names:
        leak() if name == "leak" else width(name, not args.no_cli)
