"""Quality and time of house_prices, ctr and credit_risk on public data. Test rows are i % 5 == 4.

PYROMETER_DATA=... python benchmarks/regression.py [tables] [stream] [updates] [parquet]
"""

import os
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pandas as pd

import pyrometer as pmr
from pyrometer.data.tables import read_table
from pyrometer.diagnostics.scores import log_loss
from pyrometer.models.ctr.simulate import simulate, simulate_with_truth

TABLES = {
    "King County": (
        "house_prices",
        "house_prices/king_county/kc_house_data.csv.gz",
        {"target": "price", "ignore": ["id"], "categorical": ["zipcode"]},
    ),
    "California": ("house_prices", "house_prices/california/housing.csv.gz", {"target": "median_house_value"}),
    "Online Shoppers": (
        "ctr",
        "ctr/online_shoppers/online_shoppers_intention.csv.gz",
        {"target": "Revenue", "categorical": ["OperatingSystems", "Browser", "Region", "TrafficType"]},
    ),
    "Taiwan": (
        "credit_risk",
        "credit/taiwan_default/UCI_Credit_Card.csv.gz",
        {"target": "default.payment.next.month", "ignore": ["ID"], "categorical": ["SEX", "EDUCATION", "MARRIAGE"]},
    ),
}
PERSONAL = {"groups": ["user"], "slopes": ["discount"], "time": "time"}


def load(path):
    return read_table(Path(os.environ["PYROMETER_DATA"], path))


def held_out(table):
    test = np.arange(len(table)) % 5 == 4
    return table[~test], table[test]


def timed(call, *args, **kwargs):
    began = perf_counter()
    return call(*args, **kwargs), perf_counter() - began


def default_fit(name, data, **options):
    return pmr.fit(pmr.scenario(name, data, **options))


def online_fit(data, **options):
    return pmr.fit(pmr.scenario("ctr", data, **options), "online")


def show(scores):
    return ", ".join(f"{name} {value:.4f}" for name, value in scores.items())


def tables():
    for title, (name, path, options) in TABLES.items():
        train, test = held_out(load(path))
        fit, seconds = timed(default_fit, name, train, **options)
        scores = fit.evaluate(test)
        print(f"{title}: {fit.method.name}, ok {fit.diagnostics.ok}, {seconds:.1f} s\n  {show(scores)}")
        print(f"  baseline: {show(fit.scenario.baseline(train, test).scores)}")
        additive = pmr.fit(pmr.scenario(name, train, pairs=0, **options), "online")
        print(f"  no pairs (online): {show(additive.evaluate(test))}")
        if name == "credit_risk":
            decided, defaulted = pmr.triage(fit, test, 5, 1, budget=0.1), test[options["target"]]
            cost = np.where(decided.probability < 1 / 6, 5 * defaulted, 1 - defaulted)
            print(f"  cost of reviewed / all: {cost[decided.decision == 'review'].mean() / cost.mean():.2f}")


def stream():
    ratings = load("recsys/ml-latest-small/ratings.csv.gz")
    train, test = held_out(ratings.assign(clicked=ratings.rating >= 4).drop(columns="rating"))
    train = train.sort_values("timestamp", kind="stable")
    first, *batches = (train.iloc[rows] for rows in np.array_split(np.arange(len(train)), 21))
    personal = {"groups": ["userId", "movieId"], "time": "timestamp"}
    for title, options in (("pooled", {"ignore": ["userId", "movieId", "timestamp"]}), ("user and item", personal)):
        fit, losses = online_fit(first, **options), []
        for batch in batches:
            losses.append(fit.evaluate(batch).log_loss)
            fit = fit.update(batch)
        print(f"{title}: log loss {np.mean(losses):.4f} ahead, {fit.evaluate(test).log_loss:.4f} on test")
    whole, seconds = timed(default_fit, "ctr", train, **personal)
    print(f"one fit (online): {online_fit(train, **personal).evaluate(test).log_loss:.4f} on test")
    print(f"one fit ({whole.method.name}, {seconds:.0f} s): {whole.evaluate(test).log_loss:.4f} on test")


def updates():
    clicks = simulate(rows=1_010_000, users=100_000)
    fit, seconds = online_fit(clicks[:10_000], **PERSONAL), []
    for start in range(10_000, len(clicks), 10_000):
        fit, taken = timed(fit.update, clicks[start : start + 10_000])
        seconds.append(taken)
    print(f"10,000-row update: first {seconds[0]:.2f} s, 100th {seconds[-1]:.2f}, worst {max(seconds):.2f}")


def write_clicks(folder, rows):
    clicks, truth = simulate_with_truth(rows=rows + 100_000, users=rows // 10)
    clicks[:rows].to_parquet(f"{folder}/train.parquet", index=False)
    clicks[rows:].to_parquet(f"{folder}/test.parquet", index=False)
    return log_loss(clicks.clicked[rows:], truth.probability[rows:])


def fit_clicks(folder):
    fit, seconds = timed(default_fit, "ctr", f"{folder}/train.parquet", **PERSONAL)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"{seconds:.0f} s, {peak:.2f} GB; {show(fit.evaluate(pd.read_parquet(f'{folder}/test.parquet')))}"


def parquet(rows=10_000_000):
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        truth = fresh.submit(write_clicks, folder, rows).result()
        print(f"{rows:,} rows: {fresh.submit(fit_clicks, folder).result()} (truth {truth:.4f})")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tables, stream, updates, parquet)}
    for name in sys.argv[1:] or parts:
        parts[name]()
