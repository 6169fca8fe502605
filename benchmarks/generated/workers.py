"""Trials in long-lived processes, which are replaced if a fit crashes or hangs in native code."""

import math
import os
import resource
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import lru_cache
from multiprocessing import get_context
from queue import SimpleQueue
from threading import Lock

from benchmarks.generated import generated
from benchmarks.generated.trial import RAW_EXCEPTION, TIMED_OUT, Record, trial

GRACE_SECONDS = 15

_case = lru_cache(maxsize=1)(generated)


def run(pending: Mapping[int, list[str]], workers: int, limit: float, report: Callable[[Record], None]) -> None:
    """Fit each seed by its methods. One worker takes all of a seed's, so that its truth is found once."""
    os.environ.update(dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"))
    idle, reporting = SimpleQueue(), Lock()
    for _ in range(workers):
        idle.put(_worker())

    def run_seed(seed: int) -> None:
        worker = idle.get()
        try:
            for method in pending[seed]:
                start = time.monotonic()
                try:
                    record = worker.submit(_trial, seed, method, limit).result()
                except BrokenProcessPool:
                    worker, record = _worker(), _lost(seed, method, time.monotonic() - start, limit)
                with reporting:
                    report(record)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(workers) as threads:
        list(threads.map(run_seed, pending))
    for _ in range(workers):
        idle.get().shutdown()


def _worker() -> ProcessPoolExecutor:
    """A pool of one, so that a death is laid to the fit that caused it."""
    return ProcessPoolExecutor(1, get_context("spawn"))


def _trial(seed: int, method: str, limit: float) -> Record:
    case = _case(seed)
    # Python cannot interrupt compiled code, but the kernel can end it.
    deadline = math.ceil(time.process_time() + limit + GRACE_SECONDS)
    resource.setrlimit(resource.RLIMIT_CPU, (deadline, resource.getrlimit(resource.RLIMIT_CPU)[1]))
    return trial(case, method, seed, limit)[0]


def _lost(seed: int, method: str, seconds: float, limit: float) -> Record:
    record = {"seed": seed, "method": method, "description": _case(seed).description, "seconds": round(seconds, 2)}
    if seconds > limit + GRACE_SECONDS:
        return record | {"outcome": TIMED_OUT}
    return record | {"outcome": RAW_EXCEPTION, "exception": "Crash", "message": "The process died.", "frames": []}
