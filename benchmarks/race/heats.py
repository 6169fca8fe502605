"""One timed run, in a fresh process that has done its imports and nothing else."""

import multiprocessing
import os
import pickle
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib import import_module
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from time import perf_counter, process_time
from typing import Any

Clock = Callable[[], AbstractContextManager[None]]
Row = dict[str, Any]
SYSTEMS = ["pyrometer", "cmdstan", "nutpie", "nutpie-low-rank", "numpyro"]
CORES = os.cpu_count() or 1
_forks = multiprocessing.get_context("forkserver")


def _module(system: str) -> str:
    return f"{__package__}.with_{system.split('-')[0]}"


def open_track(systems: Iterable[str]) -> None:
    """Import the systems in the process that heats are forked from."""
    _forks.set_forkserver_preload([_module(system) for system in systems])
    forkserver.ensure_running()


def _work(pipe: Connection, system: str, task: str, pickled: bytes) -> None:
    os.setpgrp()  # so that a compiler, or CmdStan's chains, end with the heat
    warnings.simplefilter("ignore")

    @contextmanager
    def clock() -> Iterator[None]:
        pipe.send({})
        wall, cpu = perf_counter(), process_time()
        yield
        pipe.send({"seconds": perf_counter() - wall, "cpu_seconds": process_time() - cpu})

    try:
        pipe.send(getattr(import_module(_module(system)), task)(clock, **pickle.loads(pickled)))
    except Exception as error:
        pipe.send({"fault": "failed", "error": f"{type(error).__name__}: {error}"[:500]})


def heat(system: str, task: str, cap: float, /, **arguments: Any) -> Row:
    """What `with_<system>.<task>(clock, **arguments)` returns, and the time that it spent inside `with clock():`.

    After `cap` seconds there it is ended, and the row has a `fault`, as it has if the task raises.
    """
    ours, theirs = _forks.Pipe()
    process = _forks.Process(target=_work, args=(theirs, system, task, pickle.dumps(arguments)))
    process.start()
    theirs.close()
    try:
        if "fault" in (row := ours.recv()):
            return row
        if not ours.poll(cap):
            return {"fault": "capped", "seconds": cap}
        row = ours.recv()
        return row if "fault" in row else row | ours.recv()
    except EOFError:
        return {"fault": "failed", "error": "Its process died."}
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
