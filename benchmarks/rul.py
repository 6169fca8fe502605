"""C-MAPSS, alerts, running units and the last layer. Needs PYROMETER_DATA. Arguments name parts."""

import os
import sys
from functools import partial
from pathlib import Path
from time import process_time

import numpy as np
import pandas as pd

import pyrometer as pmr
from pyrometer.diagnostics.scores import auc
from pyrometer.models.rul.simulate import pumps

FOLDER = Path(os.environ["PYROMETER_DATA"]) / "rul/cmapss"


def last_cycles(subset, cap, seed):
    """A fit, and its scores and the baseline's at the last cycle of each test engine."""
    began = process_time()
    problem = pmr.scenario("rul", FOLDER / f"train_{subset}.txt.gz", cap=cap)
    fit = pmr.fit(problem, seed=seed)
    found = {"seconds": fit.seconds, "cpu": process_time() - began}
    test = problem.scenario.read(FOLDER / f"test_{subset}.txt.gz")
    test["remaining_life"] = test.remaining_life.where(test.cycle == test.groupby("unit").cycle.transform("max"))
    found |= fit.evaluate(test).to_dict()
    if seed == 0:
        found |= problem.scenario.baseline(problem.data, test).scores.add_prefix("boosting_").to_dict()
    print(subset, f"cap {cap} seed {seed}:", {name: round(each, 3) for name, each in found.items()}, flush=True)
    return fit, test, found


def capped(subset):
    runs = [last_cycles(subset, 125, seed)[2] for seed in range(3)]
    print(subset, "mean:", pd.DataFrame(runs).mean().round(3).to_dict())


def uncapped():
    for subset in ("FD001", "FD002"):
        faults(*last_cycles(subset, None, 0)[:2])


def faults(fit, test):
    """One sensor of each test engine goes wrong for its last 30 cycles, by sds within its condition."""
    random, encoding = np.random.default_rng(0), fit.scenario.learned
    sensors = [name for name in encoding.names if name.startswith("sensor")]
    chosen = random.choice(sensors, test.unit.max() + 1)[test.unit]
    since = (test.cycle - test.groupby("unit").cycle.transform("max") + 30).to_numpy()
    sound = pmr.alerts(fit, test, latest=True).novelty
    for kind in ("stuck", "spiking", "drifting"):
        broken = test.copy()
        for name in sensors:
            sd = test.groupby(test.setting_1.round())[name].transform("std")
            faulty = {
                "stuck": test[name].where((since <= 0) | (test.cycle == 1)).ffill(),
                "spiking": test[name] + 5 * sd * random.choice([-1, 0, 1], len(test), p=[0.1, 0.8, 0.1]),
                "drifting": test[name] + 3 * sd * since / 30,
            }[kind]
            broken[name] = test[name].mask((chosen == name) & (since > 0), faulty)
        novelty = pmr.alerts(fit, broken, latest=True).novelty
        print(f"  {kind}: AUROC {auc(np.repeat([0, 1], len(sound)), np.concatenate([sound, novelty])):.3f}")
    for rate in (0.01, 0.05):
        score = encoding.novelty.score(encoding.readings(test, fit.scenario.fleet(test)))[0]
        print(f"  false alarms at {rate}: {np.mean(score > encoding.novelty.limit(rate)):.4f}", flush=True)


def running():
    table, (test, life) = pumps(0, 100, running=0.4)[0], pumps(1, 200)
    print(f"{1 - table.groupby('unit').failed.first().mean():.0%} of the units are still running")
    for label, options in (("censored", {"failed": "failed"}), ("taken as failed", {"ignore": ["failed"]})):
        fit = pmr.fit(pmr.scenario("rul", table, **options))
        predicted = fit.predict(test)
        bias, covered = ((predicted["mean"] - life).mean(), life.between(predicted.lower, predicted.upper).mean())
        print(f"{label}: bias {bias:+.2f} on a mean life of {life.mean():.1f}, coverage {covered:.3f}")


def last_layer():
    print(pmr.compare(pmr.scenario("rul", last_layer=True)))


PARTS = {subset: partial(capped, subset) for subset in ("FD001", "FD002")}
PARTS |= {"uncapped": uncapped, "running": running, "last_layer": last_layer}
for part in sys.argv[1:] or PARTS:
    PARTS[part]()
