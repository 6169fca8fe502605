"""The recommender against myFM, in a cold start, and at scale. Arguments name parts to run.

`accuracy` needs PYROMETER_DATA, and `pip install myfm "setuptools<80"`.
"""

import os
import resource
import sys
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd
from sklearn.preprocessing import OneHotEncoder

import pyrometer as pmr
from pyrometer.models.recommender.scenario import Recommender
from pyrometer.models.recommender.simulate import ratings

FILES = ("ml-latest-small/ratings.csv.gz", "movietweetings-100k/ratings.dat.gz")


def splits():
    for name in FILES:
        table = Recommender().read(Path(os.environ["PYROMETER_DATA"]) / "recsys" / name)
        yield Path(name).parent, table, np.arange(len(table)) % 5 == 4


def timed(call):
    began = perf_counter()
    return call(), perf_counter() - began


def report(name, table, held, method):
    fit, seconds = timed(lambda: pmr.fit(pmr.scenario("recommender", table[~held]), method, seed=0))
    scores, figures = fit.evaluate(table[held]), fit.diagnostics.figures
    print(f"{name} {method}: RMSE {scores.rmse:.4f}, coverage {scores.coverage:.3f}, {seconds:.1f} s", figures)


def accuracy():
    import myfm

    for name, table, held in splits():
        report(name, table, held, "auto")
        encoder, y = OneHotEncoder(), table["rating"].to_numpy(float)
        x = encoder.fit_transform(table.iloc[:, :2])
        began = perf_counter()
        peer = myfm.MyFMRegressor(rank=10).fit(
            x[~held], y[~held], n_iter=200, n_kept_samples=200, group_shapes=list(map(len, encoder.categories_))
        )
        seconds = perf_counter() - began
        print(f"{name} myFM: RMSE {np.mean((peer.predict(x[held]) - y[held]) ** 2) ** 0.5:.4f}, {seconds:.1f} s")


def normal():
    for name, table, held in splits():
        report(name, table, held, "normal")


def cold_start(seeds=20, rounds=40, visitors=50):
    """Half of 40 items are unrated. Each visitor rates the one shown, and regrets the best unseen."""
    regret = {strategy: np.zeros((seeds, rounds)) for strategy in ("thompson", "mean")}
    for seed in range(seeds):
        table, truth = ratings(seed, users=rounds * visitors, items=40, count=20 * rounds * visitors)
        items, table = table["item"].cat.categories, table[table["item"].cat.codes < 20]
        first = pmr.fit(pmr.scenario("recommender", table, rank=2), pmr.Gibbs(draws=40, warmup=40), seed=seed)
        for strategy, lost in regret.items():
            fit, random = first, np.random.default_rng(seed)
            for turn in range(rounds):
                rows = []
                for user in range(turn * visitors, (turn + 1) * visitors):
                    shown = pmr.recommend(fit, f"u{user}", 40, strategy, random.integers(2**32), among=items)
                    unseen = shown["item"].tolist()
                    worth = truth.mean(user, [int(item[1:]) for item in unseen])
                    lost[seed, turn] += worth.max() - worth[0]
                    rows.append((f"u{user}", unseen[0], worth[0] + truth.noise * random.normal()))
                fit = fit.update(pd.DataFrame(rows, columns=["user", "item", "rating"]))
    for turn in (rounds // 10, rounds // 4, rounds):
        thompson, greedy = (lost[:, :turn].sum(1) for lost in regret.values())
        error = (greedy - thompson).std(ddof=1) / seeds**0.5
        print(
            f"regret after {turn * visitors}: Thompson {thompson.mean():.0f}, greedy {greedy.mean():.0f} "
            f"(their gap has standard error {error:.0f})"
        )


def scale(count=10_000_000):
    """The peak includes the simulated table."""
    table, truth = ratings(0, users=count * 7 // 1000, items=count // 1000, count=count + 20_000, rank=10)
    fit, seconds = timed(lambda: pmr.fit(pmr.scenario("recommender", table[:count]), seed=0))
    rmse, peak = fit.evaluate(table[count:]).rmse, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{count:,} ratings: {seconds:.0f} s, {peak / 2**20:.1f} GB, RMSE {rmse:.3f} (noise {truth.noise})")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, normal, cold_start, scale)}
    for name in sys.argv[1:] or parts:
        parts[name]()
