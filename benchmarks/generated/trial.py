"""One fit of one case, as a record that JSON can hold."""

import signal
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyrometer as pmr
from benchmarks.generated import Case
from benchmarks.generated.judge import Score, judge

Record = dict[str, Any]

RIGHT_AND_OK = "right and ok"
RIGHT_AND_NOT_OK = "right and not ok"
WRONG_AND_NOT_OK = "wrong and not ok"
WRONG_AND_OK = "WRONG AND OK"
REFUSED = "refused"
RAW_EXCEPTION = "raw exception"
TIMED_OUT = "timed out"
OUTCOMES = (RIGHT_AND_OK, RIGHT_AND_NOT_OK, WRONG_AND_NOT_OK, WRONG_AND_OK, REFUSED, RAW_EXCEPTION, TIMED_OUT)


class OutOfTime(BaseException):
    """Not an Exception, which the fit might catch and take for a reason to try another way."""


def trial(case: Case, method: str, seed: int, limit: float) -> tuple[Record, list[Score]]:
    """Fit within `limit` seconds of CPU. There are no scores if the fit did not finish."""
    record, scores, start = {"seed": seed, "method": method, "description": case.description}, [], time.process_time()
    try:
        with _cpu_limit(limit):
            fit = pmr.fit(pmr.Problem(case.model, *case.arguments), method, seed=seed, progress=False)
            draws = fit.draws
    except OutOfTime:
        record["outcome"] = TIMED_OUT
    except Exception as error:
        record |= _failure(error)
    else:
        scores = judge(case.truth, draws)
        record |= _verdict(fit, scores)
    return record | {"seconds": round(time.process_time() - start, 2)}, scores


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise OutOfTime

    previous = signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, seconds, 1.0)  # again each second, as a finaliser can swallow one
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def _failure(error: Exception) -> Record:
    return {
        "outcome": REFUSED if isinstance(error, pmr.InputError) else RAW_EXCEPTION,
        "exception": type(error).__name__,
        "message": str(error)[:500],
        "frames": [f"{at.filename}:{at.lineno} {at.name}" for at in traceback.extract_tb(error.__traceback__)[-6:]],
    }


def _verdict(fit: pmr.Fit, scores: list[Score]) -> Record:
    ok, problems = bool(fit.diagnostics.ok), fit.diagnostics.problems
    right = not any(score.wrong for score in scores)
    outcomes = (RIGHT_AND_OK, RIGHT_AND_NOT_OK) if right else (WRONG_AND_OK, WRONG_AND_NOT_OK)
    by_mean = max(scores, key=lambda score: score.mean_error)
    by_sd = max(scores, key=lambda score: abs(score.sd_ratio - 1))
    return {
        "outcome": outcomes[not ok],
        "chosen": fit.method.name,
        "ok": ok,
        "problems": [str(problem) for problem in problems],
        "codes": [getattr(problem, "code", None) for problem in problems],
        "mean_error": round(by_mean.mean_error, 3),
        "mean_error_of": by_mean.name,
        "sd_ratio": round(by_sd.sd_ratio, 3),
        "sd_ratio_of": by_sd.name,
    }


def gist(record: Record) -> str:
    """What went wrong, or how near it came to it, in a line."""
    if "exception" in record:
        return f"{record['exception']}: {' '.join(record['message'].split())[:160]}"
    if "ok" not in record:
        return f"after {record['seconds']} s"
    errors = "{chosen}: {mean_error_of} is off by {mean_error} sd, and {sd_ratio_of} has {sd_ratio} of its sd"
    return errors.format(**record)
