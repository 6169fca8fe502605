"""One timed run, in a fresh process that has done its imports and nothing else."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import warnings
from importlib import import_module
from time import perf_counter

SYSTEMS = ("pyrometer", "numpyro", "nutpie", "pyro")
_forks = multiprocessing.get_context("forkserver")


def open_track(cache):
    """Set where every system caches, and import them all in the process that runs are forked from."""
    os.environ |= {"PYTENSOR_FLAGS": f"base_compiledir={cache / 'pytensor'}", "NUMBA_CACHE_DIR": str(cache / "numba")}
    os.environ["PYTHONWARNINGS"] = "ignore"
    _forks.set_forkserver_preload([f"{__package__}.with_{system}" for system in SYSTEMS])


def import_seconds(system):
    """What a whole process takes besides the run: starting Python, importing the system, and exiting."""
    began = perf_counter()
    subprocess.run([sys.executable, "-c", f"import {__package__}.with_{system}"], check=True)
    return perf_counter() - began


def _work(pipe, cache, system, task, pickled):
    warnings.simplefilter("ignore")
    module, args = import_module(f"{__package__}.with_{system}"), pickle.loads(pickled)
    module.prepare(cache)
    paused = 0.0

    def report(checkpoint):
        nonlocal paused
        stopped = perf_counter()
        pipe.send((stopped - began - paused, checkpoint(), False))
        pipe.recv()
        paused += perf_counter() - stopped

    pipe.send(None)
    began = perf_counter()
    try:
        result = getattr(module, task)(*args, *([report] if task == "vi" else []))
    except Exception as error:
        print(f"  {system} failed: {type(error).__name__}: {str(error)[:200]}", file=sys.stderr)
        result = None
    pipe.send((perf_counter() - began - paused, (result, paused), True))


def heat(cache, system, task, args, cap):
    """Yields (seconds on the clock, value, finished): each checkpoint, then (result, seconds paused).

    The run waits, off the clock, while the caller handles a checkpoint. It is ended at `cap` seconds.
    """
    ours, theirs = _forks.Pipe()
    process = _forks.Process(target=_work, args=(theirs, cache, system, task, pickle.dumps(args)))
    process.start()
    theirs.close()
    try:
        ours.recv()
        seconds, finished = 0.0, False
        while not finished and seconds < cap and ours.poll(cap - seconds):
            seconds, value, finished = ours.recv()
            yield seconds, value, finished
            if not finished:
                ours.send(None)
    finally:
        process.kill()
        process.join()
