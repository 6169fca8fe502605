"""Work shared among as many threads as torch is set to use."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from typing import TypeVar

import numpy as np
import torch

_BLOCK = 50_000  # numbers
Job = TypeVar("Job")
Result = TypeVar("Result")


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """One for each process, since a fork leaves its threads behind."""
    return ThreadPoolExecutor(threads, "pyrometer")


def share(work: Callable[[int, Iterator[int]], None], jobs: int, threads: int) -> None:
    """Run `work(thread, left)` on this thread and others. `left` gives each job's number to one of them.

    So a thread that wakes late holds up no other, and no result may depend on which thread takes which job. Ctrl-C
    can leave a job running, so `work` must itself hold all the memory that it writes to.
    """
    left, most = iter(range(jobs)), torch.get_num_threads()
    others: list[Future[None]] = []
    try:
        with suppress(RuntimeError):  # no pool takes work once the main thread has ended
            others += (_pool(os.getpid(), most - 1).submit(work, n, left) for n in range(1, min(threads, jobs, most)))
        work(0, left)
    finally:
        for _ in left:  # after Ctrl-C, the others finish just the job in hand
            pass
        started = [other for other in others if not other.cancel()]
        wait(started)
    for other in started:
        other.result()


def mapped(fn: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
    """`fn` of each job. It pays where `fn` spends its time in NumPy, which lets go of the GIL."""
    results: dict[int, Result] = {}
    share(lambda _, left: results.update((number, fn(jobs[number])) for number in left), len(jobs), len(jobs))
    return [results[number] for number in range(len(jobs))]


def in_blocks(fn: Callable[[np.ndarray], Result], values: np.ndarray) -> list[Result]:
    """`fn` of runs of the rows of `values`, each small enough to stay in the cache."""
    return mapped(fn, np.array_split(values, max(min(1 + values.size // _BLOCK, len(values)), 1)))
