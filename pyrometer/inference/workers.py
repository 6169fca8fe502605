"""Spreading a comparison's jobs over processes. Never threads: Pyro's handlers are global."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from joblib.externals.loky import ProcessPoolExecutor
from threadpoolctl import threadpool_limits

from pyrometer.errors import InputError
from pyrometer.inference.comparison import Job, Trial, attempt

Workers = int | Literal["ray"]
_TRIES = 3


def mapper(workers: Workers) -> Callable[[Sequence[Job]], Iterable[Trial]]:
    """What runs the jobs: this process, that many others, or the Ray cluster."""
    if workers == "ray":
        return _on_ray
    if not isinstance(workers, int) or workers < 1:
        raise InputError(f'workers must be a number of processes, or "ray", not {workers!r}.')
    return partial(map, attempt) if workers == 1 else partial(_on_processes, workers)


def _away(job: Job, threads: int) -> Trial:
    """`attempt`, with a result that holds no compiled code, and none of what the caller has already."""
    torch.set_num_threads(threads)  # the caller's, since linear algebra rounds differently with another number
    with threadpool_limits(threads):
        trial = attempt(job._replace(context=replace(job.context, progress=False)))
    if trial.fit is None:
        return trial
    return trial._replace(fit=replace(trial.fit, posterior=trial.fit.posterior.storable(), problem=None, model=None))


def _home(job: Job, trial: Trial) -> Trial:
    return trial._replace(
        fit=trial.fit and replace(trial.fit, problem=job.problem, model=job.problem.model, context=job.context)
    )


def _lost(error: Exception) -> Trial:
    return Trial(
        error=RuntimeError(f"its worker died {_TRIES} times, perhaps for lack of memory ({type(error).__name__})")
    )


def _on_processes(workers: int, jobs: Sequence[Job]) -> list[Trial]:
    """A killed worker takes its whole pool with it, so what was unfinished is run again, a job to a pool."""

    def pooled(chosen: Sequence[Job]) -> list[Any]:
        with ProcessPoolExecutor(min(workers, len(chosen)), env={"OMP_WAIT_POLICY": "passive"}) as pool:
            futures = [pool.submit(_away, job, torch.get_num_threads()) for job in chosen]
            return [future.exception() or future.result() for future in futures]

    trials = []
    for job, first in zip(jobs, pooled(jobs), strict=True):
        result = first
        for _ in range(_TRIES - 1):
            result = pooled([job])[0] if isinstance(result, BrokenExecutor) else result
        if isinstance(result, Exception):
            result = _lost(result) if isinstance(result, BrokenExecutor) else Trial(error=result)
        trials.append(_home(job, result))
    return trials


def _on_ray(jobs: Sequence[Job]) -> list[Trial]:
    try:
        import ray
    except ImportError:
        raise InputError(
            'workers="ray" needs Ray: pip install "ray[default]", or this package\'s [ray] extra.'
        ) from None
    if not ray.is_initialized():
        raise InputError('workers="ray" needs a cluster to be connected first: call ray.init(address).')
    gpus = int(jobs[0].context.device.type == "cuda")
    remote: Any = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=_TRIES - 1)(_away)
    trials = []
    for job, future in [(job, remote.remote(job, torch.get_num_threads())) for job in jobs]:
        try:
            trials.append(_home(job, ray.get(future)))
        except ray.exceptions.RayError as error:
            trials.append(_lost(error))
    return trials
