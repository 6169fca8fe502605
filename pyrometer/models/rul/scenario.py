"""The `rul` scenario."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrometer.data.cmapss import LIFE, is_cmapss, read_cmapss
from pyrometer.data.columns import column, has_column, loose, names
from pyrometer.data.records import stored
from pyrometer.data.splits import Split, split_by_unit
from pyrometer.data.tables import read_table
from pyrometer.diagnostics import scores
from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.errors import InputError, unknown
from pyrometer.inference.method import Context, Method
from pyrometer.inference.posterior import Posterior, Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.scenario import Baseline, Scenario
from pyrometer.inference.svi.method import SVI
from pyrometer.models.ensemble import Fold, ensembles, held_out
from pyrometer.models.gaussian import COLUMNS
from pyrometer.models.networks import architecture, weight_draws
from pyrometer.models.rul import baseline, model, simulate
from pyrometer.models.rul.encoding import Encoding
from pyrometer.models.rul.fleet import Fleet
from pyrometer.models.rul.forecast import Forecast
from pyrometer.models.rul.lives import Lives
from pyrometer.models.rul.sensors import Sensors
from pyrometer.models.rul.weibulls import Weibulls, last_layer, minus_brier
from pyrometer.models.rul.windows import FACTS, Windows
from pyrometer.models.summaries import once

FEWEST_UNITS = 3
TRAINING = SVI(steps=900, rate=0.01, batch_size=128, init_scale=0.01, particles=1)
_DRAWS, _HEAD_DRAWS = 20, 200  # that a prediction averages over
_PIT_ROWS = 5
_SHORTENED = 0.05
_CHUNK = 400  # rows through the network at once; with more, each call waits on fresh memory
_SCORED_ROWS = 1024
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
    unlisted: ClassVar[str] = "cannot sample a network's weights. Use normal, low_rank or map; or last_layer=True."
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
    encoder_device: str = field(default="cpu", repr=False)
    encoder_seed: int = field(default=0, repr=False)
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
        for option, name in (("unit", self.unit), ("time", self.time)):
            if not has_column(data, name):
                raise InputError(f"Name the {option}'s column with {option}=. {unknown('column', name, data.columns)}")
        fleet = self.fleet(data)
        lives = self._lives(data, fleet)
        if fleet.units < FEWEST_UNITS or not lives.failed.any():
            raise InputError(
                f"It takes at least {FEWEST_UNITS} units and one failure, and column {self.unit!r} "
                f"has {fleet.units} units, of which {len(set(fleet.unit[lives.failed]))} fail."
            )
        target, failed = self._outcome_columns(data)
        roles = list(filter(None, [self.unit, self.time, target, failed, *names(self.ignore)]))
        exact = np.where(lives.ends, lives.left, np.nan)
        sensors = Sensors.learn(data, fleet, exact, roles, names(self.categorical))
        encoding = Encoding.learn(data, fleet, sensors, lives.bound, self.window)
        # Kept by name, so that a test table without them is refused, and not scored as if every unit had failed.
        learned = replace(self, target=target, failed=failed, encoding=encoding, encoder=None)
        learned = replace(learned, encoder_seed=torch.initial_seed() % 2**32)
        return learned._last_layer(data) if self.last_layer else learned._problem(data)

    def under(self, problem: Problem, context: Context) -> Problem:
        asked = replace(self, encoder_seed=context.seed, encoder_device=str(context.device), encoder=None)
        same = (asked.encoder_seed, asked.encoder_device) == (self.encoder_seed, self.encoder_device)
        return asked._last_layer(problem.data) if self.last_layer and not same else problem

    def _problem(self, data: pd.DataFrame, batch: int | None = None) -> Problem:
        windows, life, failed = self._examples(data, _SHORTENED)
        arguments = *windows, life, failed, _BLOCK_WEIGHT / self.learned.clock.block, batch
        return Problem.of(self, data, model.weibull_lstm, self.network(), *arguments)

    def _last_layer(self, data: pd.DataFrame) -> Problem:
        """The encoder is a guide's mean. One row of each block then stands for it, at full weight."""
        whole = replace(self, last_layer=False, priors=None, members=1)
        context = Context(self.encoder_seed, torch.device(self.encoder_device))
        sites = weight_draws(whole.methods["auto"].run(whole._problem(data), context).posterior, 1000)
        encoder = {name: each.mean(0, keepdim=True) for name, each in sites.items() if not name.startswith("head.")}
        windows, life, failed = self._examples(data)
        rows = np.arange(0, len(life), self.learned.clock.block if len(life) > 1000 else 1)
        head, features = last_layer(self.network(), encoder, windows.of(rows))
        arguments = features.double(), torch.arange(len(rows)), life[rows].double(), failed[rows].double()
        return Problem.of(replace(self, encoder=encoder), data, model.weibull_lstm, head, *arguments, prior_sd=1.0)

    def network(self) -> model.WeibullLSTM:
        return model.WeibullLSTM(len(self.learned.names) + FACTS)

    def fold(self, data: pd.DataFrame, number: int, seed: int, batch: int) -> Fold:
        fleet = self.fleet(data)
        labelled = np.unique(fleet.unit[self._lives(data, fleet).given])
        if len(labelled) < 2:
            raise InputError("The table must give lives for at least 2 units.")
        held = fleet.unsorted(np.isin(fleet.unit, labelled[held_out(len(labelled), number, seed)]))
        windows, life, failed = self._examples(data[held])
        rows = slice(None, None, 1 + len(life) // _SCORED_ROWS)
        score = partial(minus_brier, self.network(), windows.of(rows), life[rows], failed[rows])
        return Fold(self._problem(data[~held], batch), data[held], score)

    def split(self, data: pd.DataFrame, share: float, seed: int) -> Split:
        return split_by_unit(data, self.unit, share, seed)

    def forecast(self, posterior: Posterior, data: pd.DataFrame, rows: np.ndarray | None = None) -> Forecast:
        """The uncapped life at each of the table's `rows`, which are positions; by default, at all."""
        fleet, encoding = self.fleet(data), self.learned
        windows, places = encoding.windows(data, fleet), fleet.unsorted(np.arange(len(fleet)))
        weibulls = once(posterior, "weibulls", lambda: self._weibulls(posterior))
        parts = [weibulls(windows.of(part)) for part in _chunks(places if rows is None else places[rows])]
        return Forecast.of(torch.cat(parts, 1), encoding.typical, encoding.shift)

    def predict(self, posterior: Posterior, data: pd.DataFrame, level: float) -> pd.DataFrame:
        return pd.DataFrame(self.forecast(posterior, data).summary(level, self._cap), data.index, COLUMNS)

    def life_over_time(self, posterior: Posterior, data: pd.DataFrame, level: float = 0.9) -> pd.DataFrame:
        """`predict`, sorted, beside each row's unit and time and its `observed` life where that is known."""
        rows = self.fleet(data).order
        predicted = self.predict(posterior, data, level).assign(observed=self.outcomes(data))
        return self.places(data, rows).assign(**{name: predicted[name].to_numpy()[rows] for name in predicted})

    def places(self, data: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
        """The `unit` and `time` at these positions."""
        cells = {"unit": column(data, self.unit).array[rows], "time": column(data, self.time).array[rows]}
        return pd.DataFrame(cells, data.index[rows])

    def outcomes(self, data: pd.DataFrame) -> np.ndarray:
        """Each row's min(life, cap), and NaN where the table does not show it."""
        fleet, (target, failed) = self.fleet(data), self._outcome_columns(data)
        shown = has_column(data, target) and column(data, target).notna().any() if target else True
        if not shown or (failed and not target and not has_column(data, failed)):
            return np.full(len(data), np.nan)
        return fleet.unsorted(self._lives(data, fleet).observed)

    def score(self, posterior: Posterior, data: pd.DataFrame) -> pd.Series:
        forecast, lives = self._confronted(posterior, data)
        known = ~np.isnan(lives.observed)
        if not known.any():
            raise InputError("Every unit here is still running, so no life is known to score against.")
        observed, (mean, _, _, lower, upper) = (lives.observed[known], forecast.summary(0.9, self._cap)[known].T)
        elpd = scores.elpd(forecast.log_density(lives.bound, lives.failed))
        found = {"coverage": scores.coverage(observed, lower, upper), "elpd": elpd}
        return pd.Series(baseline.point_scores(observed, mean) | found)

    def pit(self, posterior: Posterior, data: pd.DataFrame) -> np.ndarray:
        """Of a few rows a unit, since a unit's errors go together and the checks count rows as independent.

        A censored life falls evenly among the chances beyond its bound.
        """
        forecast, lives = self._confronted(posterior, data, a_unit=_PIT_ROWS)
        within = np.where(lives.failed, 1, np.random.default_rng(0).random(len(lives.left)))
        return 1 - forecast.survival(lives.bound) * within

    def baseline(self, train: pd.DataFrame, test: pd.DataFrame) -> Baseline | None:
        sides = []
        for data in (train, test):
            fleet = self.fleet(data)
            observed = self._lives(data, fleet).observed
            known = np.flatnonzero(~np.isnan(observed))
            sides += [baseline.features(self.learned.windows(data, fleet), known), observed[known]]
        return baseline.boosting(*sides) if len(sides[-1]) else None

    def identified(self, draws: Sites) -> Sites:
        """A network's hidden units permute, but with the encoder fixed the dense layer is identified."""
        return draws if self.last_layer else {"head.bias": draws["head.bias"]}

    def review(self, posterior: Posterior) -> Diagnostics:
        tempered = f"The likelihood is tempered: a row counts for {_BLOCK_WEIGHT / self.learned.clock.block:.2g}."
        return Diagnostics(notes=self.learned.notes + (() if self.last_layer else (tempered,)))

    @property
    def methods(self) -> Mapping[str, Method]:
        return {} if self.last_layer else ensembles(TRAINING, self.members)

    def fleet(self, data: pd.DataFrame) -> Fleet:
        return Fleet.of(data, self.unit, self.time)

    @property
    def _cap(self) -> float:
        return self.cap or np.inf

    def _outcome_columns(self, data: pd.DataFrame) -> list[str | None]:
        """`target` and `failed`. Left out, each is the column of its usual name, unless that is ignored."""
        ignored = set(map(loose, names(self.ignore)))
        return [
            given or (usual if has_column(data, usual) and loose(usual) not in ignored else None)
            for given, usual in ((self.target, LIFE), (self.failed, "failed"))
        ]

    def _lives(self, data: pd.DataFrame, fleet: Fleet) -> Lives:
        target, failed = self._outcome_columns(data)
        if self.encoding and target and failed and not has_column(data, failed):
            failed = None  # a test table that gives the true lives need not say which units failed
        return Lives.of(fleet, data, target, failed, self._cap)

    def _confronted(
        self, posterior: Posterior, data: pd.DataFrame, a_unit: int | None = None
    ) -> tuple[Forecast, Lives]:
        """The forecasts and the lives of the rows that have one."""
        fleet = self.fleet(data)
        lives = self._lives(data, fleet)
        rows = np.random.default_rng(0).permutation(lives.given)[: a_unit * fleet.units] if a_unit else lives.given
        return self.forecast(posterior, data, fleet.order[rows]), lives[rows]

    def _examples(self, data: pd.DataFrame, shortened: float = 0) -> Examples:
        fleet, encoding = self.fleet(data), self.learned
        windows, lives = encoding.windows(data, fleet, shortened), self._lives(data, fleet)
        scaled, rows = (lives.bound + encoding.shift) / encoding.typical, lives.given
        life, failed = (torch.tensor(each[rows], dtype=torch.float32) for each in (scaled, lives.failed))
        return Examples(windows._replace(history=windows.history[rows]), life, failed)

    def _weibulls(self, posterior: Posterior) -> Weibulls:
        network = architecture(model.WeibullLSTM, len(self.learned.names) + FACTS)
        return Weibulls(network, weight_draws(posterior, _HEAD_DRAWS if self.encoder else _DRAWS), self.encoder or {})


def _chunks(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, 1 + len(rows) // _CHUNK)
