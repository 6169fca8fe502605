"""The timed work. Each function runs in a process of its own, and returns its rows."""

import gc
import resource
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pandas as pd

import pyrometer as pmr
from benchmarks.width import inputs
from benchmarks.width.cases import Case
from benchmarks.width.parts import megabytes
from pyrometer.models.gene_expression.simulate import expression
from pyrometer.models.recommender.simulate import ratings

written = inputs.written
_REPEATED_FOR = 0.2  # seconds


def _peak():
    return megabytes(resource.getrusage(resource.RUSAGE_SELF))


def _warm():
    """Pay for what a process does only once, which would flatter every ratio. Returns its memory after that."""
    pmr.fit("bimodal", pmr.NUTS(draws=50))
    return _peak()


def _timed(work):
    began = perf_counter()
    return work(), perf_counter() - began


def _seconds(work):
    """The median of three calls, or of as many as there is time for. One reading can be off by a third."""
    first = _timed(work)[1]
    more = int(np.clip(_REPEATED_FOR / first, 2, 50))
    return float(np.median([first, *(_timed(work)[1] for _ in range(more))]))


def _answer_seconds(work):
    """The median of 50 calls, after one that fills the caches."""
    work()
    return float(np.median([_timed(work)[1] for _ in range(50)]))


def _memory(baseline):
    return [{"call": "peak", "value": _peak()}, {"call": "growth", "value": _peak() - baseline}]


def scenario(name, case, size):
    """`compare` holds the one fit: given test rows, it trains on all the others."""
    data, new, options = inputs.made(case, size)
    baseline = _warm()
    problem, encoding = _timed(lambda: pmr.scenario(name, data, **options))
    test = None if name == "fault_diagnosis" else new
    comparison, comparing = _timed(lambda: pmr.compare(problem, [case.method], test=test))
    fit = comparison.fits[case.method]
    seconds = {"fit": encoding + fit.seconds, "compare": encoding + comparing}
    with TemporaryDirectory() as folder:
        saved = Path(folder, "a.fit")
        works = {
            "predict": lambda: fit.predict(new),
            "update": lambda: fit.update(new),
            "save": lambda: fit.save(saved),
            "load": lambda: pmr.load(saved),
            "report": lambda: comparison.report(Path(folder, "page.html")),
        }
        for call, work in works.items():
            if new is not None or call not in ("predict", "update"):
                with suppress(pmr.Unsupported):
                    seconds[call] = _seconds(work)
    rows = [*({"call": call, "value": value} for call, value in seconds.items()), *_memory(baseline)]
    if isinstance(data, pd.DataFrame):
        rows.append({"call": "one row", "value": _answers(fit, {"": _one_row(new)})[0]["value"]})
    return rows


def method(name, scenario, case, size):
    data, _, options = inputs.made(case, size)
    baseline = _warm()
    fit, seconds = _timed(lambda: pmr.fit(pmr.scenario(scenario, data, **options), name))
    return [{"call": "fit", "value": seconds}, {"call": "ok", "value": fit.diagnostics.ok}, *_memory(baseline)]


def _answers(fit, works):
    """Rows for each of `works`, a function of a fit, from this fit and from its file."""
    with TemporaryDirectory() as folder:
        fit.save(Path(folder, "a.fit"))
        loaded = pmr.load(Path(folder, "a.fit"))
    return [
        {"size": 1, "call": call, "value": [_answer_seconds(partial(work, each)) for each in (fit, loaded)]}
        for call, work in works.items()
    ]


def top_ten():
    """The fit skips its warm-up, which changes what is recommended but not the work."""
    table = ratings(0, users=1000, items=100_000, count=100_000, rank=10)[0]
    table["item"] = table["item"].cat.categories
    fit = pmr.fit(pmr.scenario("recommender", table), pmr.Gibbs(warmup=0))
    works = {
        f"top 10 of 100,000 items, by `{strategy}`": partial(pmr.recommend, user="u1", strategy=strategy)
        for strategy in ("thompson", "mean")
    }
    return _answers(fit, works)


def many_genes():
    """The fit is short, but has as many draws as a prediction ever uses."""
    table = expression()[0]
    fit = pmr.fit(pmr.scenario("gene_expression", table), pmr.Gibbs(draws=250, warmup=0, thin=1))
    return _answers(fit, {"one row of gene_expression, 5,000 genes": _one_row(table)})


def many_columns():
    table = inputs.wide_sales(0, 2000, idle=295)
    fit = pmr.fit(pmr.scenario("house_prices", table), "online")
    return _answers(fit, {"one row of house_prices, 300 columns": _one_row(table)})


def many_categories():
    table = inputs.worded_sales(0, 2000, words=100)
    fit = pmr.fit(pmr.scenario("house_prices", table), "online")
    return _answers(fit, {"one row of house_prices, 100 more columns of categories": _one_row(table)})


def _one_row(table):
    row = table[:1].copy()
    return lambda fit: fit.predict(row)


def fifty_fits():
    """Each has its own number of rows, so that nothing kept for one can serve another."""
    rows = []
    for count in range(1, 51):
        data, _, options = inputs.made(Case("sales", 300, options=(("terms", "linear"),)), 300 + count)
        pmr.fit(pmr.scenario("house_prices", data, **options), ("nuts", "full_rank")[count % 2]).predict(data)
        if count % 10 == 0:
            gc.collect()
            found = {"live objects": len(gc.get_objects()), "peak MB": _peak()}
            rows += [{"size": count, "call": call, "value": value} for call, value in found.items()]
    return rows
