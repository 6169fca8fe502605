"""The `rul` scenario."""

import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyrometer.data.cmapss import LIFE, is_cmapss, read_cmapss
from pyrometer.data.columns import column, has_column, names
from pyrometer.data.records import stored
from pyrometer.data.splits import Split, split_by_unit
from pyrometer.data.tables import read_table
from pyrometer.diagnostics import scores
from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.errors import InputError
from pyrometer.inference.method import Context, Method
from pyrometer.inference.posterior import Posterior, Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.scenario import Baseline, Scenario
from pyrometer.inference.svi import SVI
from pyrometer.models.ensemble import Ensemble, Fold, held_out
from pyrometer.models.gaussian import COLUMNS
from pyrometer.models.networks import Weights, architecture, weight_draws
from pyrometer.models.rul import baseline, model, simulate
from pyrometer.models.rul.encoding import Encoding
from pyrometer.models.rul.fleet import Fleet, lives
from pyrometer.models.rul.forecast import Forecast, encoded, weibulls
from pyrometer.models.rul.sensors import Sensors
from pyrometer.models.rul.windows import FACTS, Windows
from pyrometer.models.summaries import once

FEWEST_UNITS = 3
TRAINING = SVI(steps=900, rate=0.01, batch_size=128, init_scale=0.01, particles=1)
_DRAWS, _HEAD_DRAWS = 20, 200  # that a prediction averages over
_SHORTENED = 0.05
_CHUNK = 1024  # rows through the network at once
_BLOCK_WEIGHT = 2.0  # observations that a block of rows counts for; chosen on held-out training engines


class Examples(NamedTuple):
    """The rows whose life is given, with it cut at the cap and in the model's own scale."""

    windows: Windows
    life: Tensor
    failed: Tensor


@stored("rul")
@dataclass(frozen=True)
class RemainingLife(Scenario):
    """How long each machine has left, from its sensors' history, by a Bayesian Weibull LSTM.

    unit, time: the columns that say which machine a row is, and when. All others are sensors, bar `ignore`.
    target: a column of remaining life. Without it, each unit's last row is its failure.
    failed: a yes/no column. A unit with no yes is still running, and its life is known only to be longer.
    cap: predict min(life, cap). Longer lives are censored there.
    window: how far back the network looks, in the time's units. By default, 0.6 of a usual unit's record.
    last_layer: train the LSTM once and fix it, so that every method can fit the dense layer above it.
    members: how many guides are mixed, each stopped on its own fifth of the units.
    """

    name: ClassVar[str] = "rul"
    unit: str = "unit"
    time: str = "cycle"
    target: str | None = None
    failed: str | None = None
    cap: float | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    window: float | None = None
    last_layer: bool = False
    members: int = 3
    priors: Mapping[str, Any] | None = None
    encoding: Encoding | None = field(default=None, repr=False)
    encoder: Mapping[str, Tensor] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("cap", "window"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float | np.number) and 0 < value < np.inf):
                raise InputError(f"{name} must be a time above 0, such as 125, not {value!r}.")

    @property
    def compared(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("normal", "full_rank", "mixture", "nuts") if self.last_layer else ("map", "normal")

    @property
    def learned(self) -> Encoding:
        assert self.encoding
        return self.encoding

    def read(self, source: Any) -> pd.DataFrame:
        if isinstance(source, str | os.PathLike) and is_cmapss(path := Path(source).expanduser()):
            return read_cmapss(path, self.unit, self.time, self.target or LIFE)
        return read_table(source)

    def simulate(self, seed: int) -> Problem:
        table, life = simulate.pumps(seed, running=0.4 if self.failed else 0)
        table = table.rename(columns={"unit": self.unit, "cycle": self.time, "failed": self.failed})
        return self.encode(table.assign(**{self.target: life}) if self.target else table)

    def encode(self, data: pd.DataFrame) -> Problem:
        fleet = self.fleet(data)
        life, failed = self._lives(data, fleet)
        if fleet.units < FEWEST_UNITS or not failed[life < self._cap].any():
            raise InputError(
                f"It takes at least {FEWEST_UNITS} units and one failure, and column {self.unit!r} "
                f"has {fleet.units} units, of which {len(set(fleet.unit[failed & (life < self._cap)]))} fail."
            )
        roles = filter(None, [self.unit, self.time, self._target(data), self.failed, *names(self.ignore)])
        sensors = Sensors.learn(data, fleet, life, list(roles), names(self.categorical))
        encoding = Encoding.learn(data, fleet, sensors, np.minimum(life, self._cap), self.window)
        learned = replace(self, encoding=encoding, encoder=None)
        return learned._last_layer(data) if self.last_layer else learned._problem(data)

    def _problem(self, data: pd.DataFrame, batch: int | None = None) -> Problem:
        windows, life, failed = self._examples(data, _SHORTENED)
        arguments = *windows, life, failed, _BLOCK_WEIGHT / self.learned.clock.block, batch
        return Problem.of(self, data, model.weibull_lstm, self.network(), *arguments)

    def _last_layer(self, data: pd.DataFrame) -> Problem:
        """The encoder is a guide's mean. One row of each block then stands for it, at full weight."""
        whole = replace(self, last_layer=False, priors=None, members=1)
        posterior = whole.adapt(SVI()).run(whole._problem(data), Context()).posterior
        sites = weight_draws(posterior, 1000)
        encoder = {name: each.mean(0, keepdim=True) for name, each in sites.items() if "lstm" in name}
        windows, life, failed = self._examples(data)
        rows = np.arange(0, len(life), self.learned.clock.block if len(life) > 1000 else 1)
        features = torch.cat([encoded(encoder, windows.of(part))[0] for part in _chunks(rows)])
        head = nn.Sequential(OrderedDict(head=nn.Linear(model.HIDDEN, 2)))
        arguments = (each.double() for each in (features, life[rows], failed[rows]))
        return Problem.of(replace(self, encoder=encoder), data, model.last_layer, head, *arguments)

    def network(self) -> model.WeibullLSTM:
        return model.WeibullLSTM(len(self.learned.names) + FACTS)

    def fold(self, data: pd.DataFrame, number: int, seed: int, batch: int) -> Fold:
        fleet = self.fleet(data)
        labelled = np.unique(fleet.unit[~np.isnan(self._lives(data, fleet)[0])])
        if len(labelled) < 2:
            raise InputError(f"Column {self._target(data)!r} must give lives for at least 2 units.")
        held = fleet.unsorted(np.isin(fleet.unit, labelled[held_out(len(labelled), number, seed)]))
        windows, life, failed = self._examples(data[held])
        rows = slice(None, None, 1 + len(life) // _CHUNK)
        score = partial(_sharpness, self.network(), windows.of(rows), life[rows], failed[rows])
        return Fold(self._problem(data[~held], batch), data[held], score)

    def split(self, data: pd.DataFrame, share: float, seed: int) -> Split:
        return split_by_unit(data, self.unit, share, seed)

    def forecast(self, posterior: Posterior, data: pd.DataFrame, rows: np.ndarray | None = None) -> Forecast:
        """The uncapped life at each of the table's `rows`, which are positions; by default, at all."""
        fleet, encoding = self.fleet(data), self.learned
        windows, places = encoding.windows(data, fleet), fleet.unsorted(np.arange(len(fleet)))
        weights = once(posterior, "weights", lambda: self._weights(posterior))
        network = architecture(model.WeibullLSTM, windows.readings.shape[1])
        parts = _chunks(places if rows is None else places[rows])
        laws = torch.cat([weibulls(network, weights, windows.of(part)) for part in parts], 1).double().numpy()
        return Forecast(laws[..., 0] + np.log(encoding.typical), laws[..., 1], encoding.shift)

    def predict(self, posterior: Posterior, data: pd.DataFrame, level: float) -> pd.DataFrame:
        return pd.DataFrame(self.forecast(posterior, data).summary(level, self._cap), data.index, COLUMNS)

    def life_over_time(self, posterior: Posterior, data: pd.DataFrame, level: float = 0.9) -> pd.DataFrame:
        """`predict`, sorted, beside each row's unit and time and its `observed` life where that is known."""
        rows = self.fleet(data).order
        predicted = self.predict(posterior, data, level).assign(observed=self.outcomes(data))
        return self.places(data, rows).assign(
            **{name: predicted[name].to_numpy()[rows] for name in predicted}
        )

    def places(self, data: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
        """The `unit` and `time` at these positions."""
        cells = {"unit": column(data, self.unit).array[rows], "time": column(data, self.time).array[rows]}
        return pd.DataFrame(cells, data.index[rows])

    def outcomes(self, data: pd.DataFrame) -> np.ndarray:
        """Each row's min(life, cap), and NaN where the table does not show it."""
        fleet = self.fleet(data)
        return fleet.unsorted(self._capped(*self._lives(data, fleet, required=False)))

    def score(self, posterior: Posterior, data: pd.DataFrame) -> pd.Series:
        rows, life, failed = self._given(data)
        forecast, observed = self.forecast(posterior, data, rows), self._capped(life, failed)
        known = ~np.isnan(observed)
        if not known.any():
            raise InputError("Every unit here is still running, so no life is known to score against.")
        mean, _, _, lower, upper = forecast.summary(0.9, self._cap)[known].T
        density = forecast.log_density(np.minimum(life, self._cap), failed & (life < self._cap))
        found = {"coverage": scores.coverage(observed[known], lower, upper), "elpd": scores.elpd(density)}
        return pd.Series(baseline.point_scores(observed[known], mean) | found)

    def pit(self, posterior: Posterior, data: pd.DataFrame) -> np.ndarray:
        """A censored life falls evenly among the chances beyond its bound."""
        rows, life, failed = (each[:: 1 + len(data) // 2000] for each in self._given(data))
        beyond = self.forecast(posterior, data, rows).survival(np.minimum(life, self._cap))
        return 1 - beyond * np.where(
            failed & (life < self._cap), 1, np.random.default_rng(0).random(len(rows))
        )

    def baseline(self, train: pd.DataFrame, test: pd.DataFrame) -> Baseline | None:
        sides = []
        for data in (train, test):
            fleet = self.fleet(data)
            observed = self._capped(*self._lives(data, fleet))
            known = np.flatnonzero(~np.isnan(observed))
            sides += [baseline.features(self.learned.windows(data, fleet), known), observed[known]]
        return baseline.boosting(*sides) if len(sides[-1]) else None

    def identified(self, draws: Sites) -> Sites:
        """A network's hidden units permute, but with the encoder fixed the dense layer is identified."""
        return draws if self.last_layer else {"head.bias": draws["head.bias"]}

    def review(self, posterior: Posterior) -> Diagnostics:
        encoding = self.learned
        unused = {
            name: "it is constant within each operating condition"
            for name in encoding.sensors.names
            if name not in encoding.names
        } | dict(encoding.sensors.unused)
        notes = [
            f"Left out {', '.join(str(name) for name in unused if unused[name] == why)}: {why}."
            for why in dict.fromkeys(unused.values())
        ]
        if settings := [encoding.sensors.names[index] for index in encoding.conditions.settings]:
            notes += [
                f"Found {len(encoding.conditions.mean)} operating conditions, by {', '.join(settings)}."
            ]
        return Diagnostics(notes=tuple(notes))

    def adapt(self, method: Method) -> Method:
        instead = "normal, low_rank or map; or last_layer=True, which every method can fit"
        return method if self.last_layer else Ensemble.adapting(method, self.members, TRAINING, instead)

    def fleet(self, data: pd.DataFrame) -> Fleet:
        return Fleet.of(data, self.unit, self.time)

    @property
    def _cap(self) -> float:
        return self.cap or np.inf

    def _target(self, data: pd.DataFrame) -> str | None:
        return self.target or (LIFE if has_column(data, LIFE) else None)

    def _lives(
        self, data: pd.DataFrame, fleet: Fleet, required: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        target = self._target(data)
        if not required and not all(has_column(data, name) for name in (target, self.failed) if name):
            return np.full(len(data), np.nan), np.zeros(len(data), bool)
        # A table that gives the true lives, as a test set does, need not say which units failed.
        unsaid = self.encoding and target and self.failed and not has_column(data, self.failed)
        life, failed = lives(fleet, data, target, None if unsaid else self.failed)
        if required and np.isnan(life).all():
            raise InputError(
                f"Column {target!r} is empty. For a C-MAPSS test file, put its RUL file beside it."
            )
        return life, failed

    def _capped(self, life: np.ndarray, failed: np.ndarray) -> np.ndarray:
        """min(life, cap), and NaN where a running unit has not yet shown it."""
        return np.where(failed | (life >= self._cap), np.minimum(life, self._cap), np.nan)

    def _given(self, data: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The positions of the rows whose life is given, that life, and whether it ended in failure."""
        fleet = self.fleet(data)
        life, failed = self._lives(data, fleet)
        given = ~np.isnan(life)
        return fleet.order[given], life[given], failed[given]

    def _examples(self, data: pd.DataFrame, shortened: float = 0) -> Examples:
        fleet, encoding = self.fleet(data), self.learned
        windows, (life, failed) = encoding.windows(data, fleet, shortened), self._lives(data, fleet)
        given = ~np.isnan(life)
        scaled = (np.minimum(life, self._cap) + encoding.shift) / encoding.typical
        return Examples(
            windows._replace(history=windows.history[given]),
            *(
                torch.tensor(each[given], dtype=torch.float32)
                for each in (scaled, failed & (life < self._cap))
            ),
        )

    def _weights(self, posterior: Posterior) -> Weights:
        return weight_draws(posterior, _HEAD_DRAWS if self.encoder else _DRAWS) | dict(self.encoder or {})


def _chunks(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, 1 + len(rows) // _CHUNK)


def _sharpness(
    network: model.WeibullLSTM, windows: Tensor, life: Tensor, failed: Tensor, weights: Weights
) -> float:
    """Minus the Brier score of the survival curves, wherever the outcome is known.

    The log density would be ruled by the one most surprising unit, and would stop training far too early.
    """
    log_scale, log_shape = weibulls(network, weights, windows).unbind(-1)
    times = torch.linspace(0.02, 0.98, 25)[:, None, None] * life.max()
    alive = torch.exp(-(log_shape.exp() * (times.log() - log_scale)).exp()).mean(1)
    lasted = life > times[:, 0]
    return -float((alive - lasted.float()).square()[lasted | (failed > 0)].mean())
