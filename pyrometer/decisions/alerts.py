"""Which machines are about to fail, and which give readings that the model does not know."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyrometer.errors import InputError, Unsupported
from pyrometer.inference.fit import Fit
from pyrometer.models.rul.novelty import SIGNS
from pyrometer.models.rul.scenario import RemainingLife

_CURVE_POINTS = 100


def alerts(
    fit: Fit,
    table: Any,
    within: float | None = None,
    *,
    chance: float = 0.5,
    false_alarms: float = 0.01,
    latest: bool = False,
) -> pd.DataFrame:
    """A row for each row of `table`, or for each unit's `latest`, from that row and its unit's earlier ones.

    `failure` is the chance of failing `within` this time (by default, 0.15 of a usual unit's record), and the
    unit is `failing` if that reaches `chance`. It is `novel` if `novelty` is above 1, which on held-out sound
    units happened in the share `false_alarms` of rows. Then `reason` names the sensor, and the forecast is
    not to be relied on. `alert` is either.
    """
    scenario = _scenario(fit, "alerts")
    for name, share in (("chance", chance), ("false_alarms", false_alarms)):
        if not 0 < share < 1:
            raise InputError(f"{name} must lie between 0 and 1, not {share!r}.")
    data, encoding = scenario.read(table), scenario.learned
    [within] = _horizons(scenario, [_usual_horizon(scenario) if within is None else within])
    fleet = scenario.fleet(data)
    rows = np.sort(fleet.order[np.unique(fleet.last)]) if latest else np.arange(len(data))
    failure = 1 - scenario.forecast(fit.posterior, data, rows).survival(within)
    score, sign, sensor = (
        fleet.unsorted(each)[rows] for each in encoding.novelty.score(encoding.readings(data, fleet))
    )
    novelty = score / encoding.novelty.limit(false_alarms)
    reasons = np.array(
        [[f"{name} is {each}" for each in SIGNS] for name in encoding.names]
        + [["unknown operating condition"] * len(SIGNS)],
        object,
    )
    failing, novel = failure >= chance, novelty > 1
    return scenario.places(data, rows).assign(
        alert=failing | novel,
        failing=failing,
        failure=failure,
        novel=novel,
        novelty=novelty,
        reason=np.where(novel, reasons[sensor, sign], np.where(failing, f"likely to fail within {within:g}", "")),
    )


def survival(fit: Fit, table: Any, horizons: Sequence[float] | float | None = None) -> pd.DataFrame:
    """Each row's chance of lasting longer than each of the `horizons`, which are the columns.

    One minus it is the chance of failing within that time. By default they run from 0 to the cap, or to a
    usual unit's record.
    """
    scenario = _scenario(fit, "survival")
    data, clock = scenario.read(table), scenario.learned.clock
    if horizons is None:
        steps = np.ceil((scenario.cap or clock.span) / clock.step)
        times = clock.step * np.arange(0, steps, np.ceil(steps / _CURVE_POINTS))
    else:
        times = _horizons(scenario, horizons)
    forecast = scenario.forecast(fit.posterior, data)
    curves = np.column_stack([forecast.survival(time) for time in times])
    return pd.DataFrame(curves, data.index, pd.Index(times, name="horizon"))


def _scenario(fit: Fit, verb: str) -> RemainingLife:
    if not isinstance(fit.scenario, RemainingLife):
        raise Unsupported(f"{verb} needs a fit of rul.")
    return fit.scenario


def _usual_horizon(scenario: RemainingLife) -> float:
    clock = scenario.learned.clock
    return min(clock.step * max(round(0.15 * clock.span / clock.step), 1), scenario.cap or np.inf)


def _horizons(scenario: RemainingLife, horizons: Sequence[float] | float) -> np.ndarray:
    times = np.atleast_1d(np.asarray(horizons, float))
    if not (len(times) and (times >= 0).all()):
        raise InputError(f"A horizon is a time from 0 up, not {horizons!r}.")
    if scenario.cap and times.max() > scenario.cap:
        raise InputError(
            f"The fit knows nothing of lives beyond its cap of {scenario.cap:g}, so not of {times.max():g}. "
            "Ask for less, or fit with a higher cap."
        )
    return times
