"""Spreading a comparison's jobs over processes. Never threads, which would only take turns with Pyro."""

import signal
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import BrokenExecutor, Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from joblib.externals.loky import ProcessPoolExecutor
from threadpoolctl import threadpool_limits

from pyrometer.errors import InputError
from pyrometer.inference.comparison import STOPPED, Job, Trial, attempt

Workers = int | Literal["ray"]
_TRIES = 3


def mapper(workers: Workers) -> Callable[[Sequence[Job]], Iterable[Trial]]:
    """What runs the jobs: this process, that many others, or the Ray cluster."""
    if workers == "ray":
        return _on_ray
    if not isinstance(workers, int) or workers < 1:
        raise InputError(f'workers must be a number of processes, or "ray", not {workers!r}.')
    return _in_turn if workers == 1 else partial(_on_processes, workers)


def _in_turn(jobs: Sequence[Job]) -> list[Trial]:
    trials: list[Trial] = []
    for job in jobs:
        trials.append(STOPPED if trials and trials[-1].interrupted else attempt(job))
    return trials


def _away(job: Job, threads: int) -> Trial:
    """`attempt`, with a result that holds no compiled code, and none of what the caller has already."""
    torch.set_num_threads(threads)  # the caller's, since linear algebra rounds differently with another number
    with threadpool_limits(threads):
        trial = attempt(job._replace(context=replace(job.context, progress=False)))
    if trial.fit is None:
        return trial
    return trial._replace(fit=replace(trial.fit, posterior=trial.fit.posterior.storable(), problem=None, model=None))


def _home(job: Job, trial: Trial) -> Trial:
    if trial.fit is None:
        return trial
    problem, memory = job.problem, trial.fit.memory
    memory = memory if problem.scenario else memory.taken_home(problem)
    context = replace(trial.fit.context, device=job.context.device, progress=job.context.progress)
    return trial._replace(fit=replace(trial.fit, problem=problem, model=problem.model, context=context, memory=memory))


def _lost(error: Exception) -> Trial:
    return Trial(
        error=RuntimeError(f"its worker died {_TRIES} times, perhaps for lack of memory ({type(error).__name__})")
    )


def _on_processes(workers: int, jobs: Sequence[Job]) -> list[Trial]:
    """A killed worker takes its whole pool with it, so what was unfinished is run again, a job to a pool."""
    results = _pooled(workers, jobs)
    for number, job in enumerate(jobs):
        for _ in range(_TRIES - 1):
            if isinstance(results[number], BrokenExecutor):
                results[number] = STOPPED if any(each is STOPPED for each in results) else _pooled(1, [job])[0]
    trials = [
        _lost(each) if isinstance(each, BrokenExecutor) else Trial(error=each) if isinstance(each, Exception) else each
        for each in results
    ]
    return [_home(job, trial) for job, trial in zip(jobs, trials, strict=True)]


def _pooled(workers: int, jobs: Sequence[Job]) -> list[Any]:
    """Each job's trial or exception. A terminal sends Ctrl-C to the workers too, but it is this process that acts."""
    pool = ProcessPoolExecutor(
        min(workers, len(jobs)),
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
        env={"OMP_WAIT_POLICY": "passive"},
    )
    futures: list[Future[Trial]] = []
    finished = False
    try:
        with suppress(KeyboardInterrupt):
            futures.extend(pool.submit(_away, job, torch.get_num_threads()) for job in jobs)
            finished = not wait(futures).not_done
        results = [(each.exception() or each.result()) if each.done() else STOPPED for each in futures]
    finally:
        pool.shutdown(kill_workers=not finished)
    return results + [STOPPED] * (len(jobs) - len(results))


def _on_ray(jobs: Sequence[Job]) -> list[Trial]:
    try:
        import ray
    except ImportError:
        raise InputError(
            'workers="ray" needs Ray: pip install "ray[default]", or this package\'s [ray] extra.'
        ) from None
    if not ray.is_initialized():
        raise InputError('workers="ray" needs a cluster to be connected first: call ray.init(address).')
    on_gpu, threads = jobs[0].context.device.type == "cuda", torch.get_num_threads()
    # A job that asks for more CPUs than any machine has would wait for ever.
    sizes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    most = max((int(each.get("CPU", 0)) for each in sizes if each.get("GPU") or not on_gpu), default=0)
    threads = min(threads, most or threads)
    remote: Any = ray.remote(num_cpus=threads, num_gpus=int(on_gpu), max_retries=_TRIES - 1)(_away)
    futures: list[Any] = []
    try:
        futures.extend(remote.remote(_on_reserved_gpu(job), threads) for job in jobs)
        ready = ray.wait(futures, num_returns=len(futures))[0]
    except KeyboardInterrupt:
        ready, pending = ray.wait(futures, num_returns=len(futures), timeout=0) if futures else ([], [])
        for future in pending:
            ray.cancel(future, force=True)
    trials = [STOPPED] * len(jobs)
    for number, future in enumerate(futures):
        try:
            trials[number] = _home(jobs[number], ray.get(future)) if future in ready else STOPPED
        except ray.exceptions.RayError as error:
            trials[number] = _lost(error)
    return trials


def _on_reserved_gpu(job: Job) -> Job:
    """A job sees only the GPU that it reserved, and sees it as the first."""
    if job.context.device.type != "cuda":
        return job
    return job._replace(context=replace(job.context, device=torch.device("cuda", 0)))
