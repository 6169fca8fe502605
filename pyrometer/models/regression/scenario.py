"""What the regression scenarios share: from a table to a problem, and from a posterior to its terms."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np
import pandas as pd
import torch

from pyrometer.data.batches import Batches, Data, in_order, read_batches, sample, shuffled
from pyrometer.data.columns import column, find_column, loose, names
from pyrometer.data.encoder import Encoded, Encoder
from pyrometer.data.splits import split_at_random, split_by_time
from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.errors import InputError, Unsupported, unknown
from pyrometer.inference.fit import Fit
from pyrometer.inference.method import Context, Method, Outcome
from pyrometer.inference.posterior import Posterior, Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.scenario import Scenario
from pyrometer.models.regression import arguments, explanation, pilot
from pyrometer.models.regression.belief import Belief
from pyrometer.models.regression.coverage import Coverage
from pyrometer.models.regression.evidence import Evidence, Prior, tuned
from pyrometer.models.regression.expansion import extrapolated, reexpanded, with_exact_noise
from pyrometer.models.regression.families import Family
from pyrometer.models.regression.layout import Layout
from pyrometer.models.regression.newton import settle
from pyrometer.models.regression.online import Online, gaussian, too_long
from pyrometer.models.regression.remainder import Remainder
from pyrometer.models.regression.threads import threads_for

FEWEST_ROWS = 3
MOST_NUMBERS = 2000
PILOT_ROWS = 100_000  # a longer table has its terms chosen on a sample, and is fitted online by default
MOST_SAMPLED = 5000  # weights, beyond which a sampler takes many minutes and online is the default
MOST_CELLS = 250_000_000  # in the Pyro model's matrices: 2 GB
_BATCH_ROWS = 200_000
_BATCH_CELLS = 20_000_000


@dataclass(frozen=True, eq=False)
class Regression(Scenario):
    """Options common to all three.

    target: the column to predict. Every other column is a feature, but for `ignore` and `time`.
    categorical: columns of codes, such as postcodes, that would otherwise be read as numbers.
    groups: categories, such as users, whose spread is always sampled.
    slopes: numbers whose effect differs among the levels of the first of `groups`.
    time: the column by which `compare` holds out the latest rows.
    terms: "linear" gives the plain regression, with no curves or pairs.
    pairs: the most surfaces over two columns that may be added.
    forget: the share of what has been learned that each `update` discards, to follow drift.
    """

    family: ClassVar[Family]

    target: str = "target"
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    groups: Sequence[str] = ()
    slopes: Sequence[str] = ()
    time: str | None = None
    terms: Literal["smooth", "linear"] = "smooth"
    pairs: int = 8
    forget: float = 0.0
    priors: Mapping[str, Any] | None = None
    learned: tuple[Layout, Evidence] | None = field(default=None, repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)
    long: bool = field(default=False, repr=False)
    remainder: Remainder | None = field(default=None, repr=False)
    coverage: Coverage | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for option in ("ignore", "categorical", "groups", "slopes"):
            object.__setattr__(self, option, names(getattr(self, option)))
        if self.terms not in ("smooth", "linear"):
            raise unknown("value of terms", self.terms, ("smooth", "linear"))
        if not (isinstance(self.pairs, int | np.integer) and self.pairs >= 0):
            raise InputError(f"pairs is how many surfaces may be added, 0 or more, not {self.pairs!r}.")
        if not (isinstance(self.forget, int | float) and 0 <= self.forget < 1):
            raise InputError(f"forget is a share, at least 0 and below 1, not {self.forget!r}.")

    @abstractmethod
    def response(self, cells: pd.Series) -> np.ndarray:
        """The target column as the model observes it."""

    @abstractmethod
    def centre_and_unit(self, y: np.ndarray) -> tuple[float, float]:
        """The predictor's typical value and spread. Refuses a target with nothing to learn from."""

    @abstractmethod
    def model(self) -> Callable[..., None]: ...

    @property
    def layout(self) -> Layout:
        assert self.learned is not None
        return self.learned[0]

    @property
    def evidence(self) -> Evidence:
        assert self.learned is not None
        return self.learned[1]

    def read(self, source: Any) -> Data:
        return read_batches(source)

    def split(self, data: Data, share: float, seed: int) -> tuple[Data, Data]:
        name = self.time or self.target
        table = data.load(name).reset_index(drop=True) if isinstance(data, Batches) else data
        if self.time:
            train, test = split_by_time(table, self.time, share)
        else:
            train, test = split_at_random(table, share, seed, None if self.family.noisy else self.observed(table))
        return (data.take(train.index), data.take(test.index)) if isinstance(data, Batches) else (train, test)

    def encode(self, data: Data) -> Problem:
        table = sample(data, PILOT_ROWS, *self.groups[:1])
        encoder, groups, slopes = self._features(table)
        rows, y = encoder.encode(table), self.observed(table)
        smooth = self.terms == "smooth"
        with threads_for(len(encoder.numbers)):
            curves = pilot.smooth_curves(encoder, rows) if smooth else ()
            layout = Layout(encoder, curves, pilot.level_effects(encoder, groups, slopes), *self.centre_and_unit(y))
            learned = pilot.fit_pilot(layout, rows, y, self.family, self.pairs if curves else 0)
            scenario = replace(self, learned=learned, notes=pilot.notes(encoder, rows, y), long=len(data) > len(table))
        scenario, empty = replace(scenario, coverage=Coverage.of(encoder, table)), Evidence.none(*learned)
        width = sum(len(curve.loadings) for curve in scenario.layout.curves) + table.shape[1]
        whole = not scenario.long or (not isinstance(data, Batches) and len(data) * width <= MOST_CELLS)
        if self.priors:  # refuse a prior that fits no site, or no method, before the long pass
            scenario._problem(table.iloc[:FEWEST_ROWS])
            if not whole:
                scenario._refuse_unmatched_priors()
        if scenario.long:
            scenario = scenario._absorb(empty, data)
        rest = data if scenario.long else table
        scenario = scenario._revisit(empty, Remainder.none(empty.joint), rest)
        if whole:
            return scenario._problem(cast(pd.DataFrame, rest))
        problem = Problem(too_long, len(data))
        problem.scenario, problem.data = scenario, data
        return problem

    def default_method(self) -> Method | None:
        large = self.long or sum(self.layout.sizes.values()) > MOST_SAMPLED
        return Online() if large and not arguments.unmatched(self.priors, self.layout) else None

    def identified(self, draws: Sites) -> Sites:
        """Slopes and effects under their columns' names, in place of the sites that they are made from."""
        named = {site: values for site, values in draws.items() if site != "beta" and not site.endswith(".raw")}
        count = len(self.layout.spreads)
        gaps = {f"{self.layout.encoder.numbers[j].name}.empty": count + i for i, j in enumerate(self.layout.gaps)}
        return named | {name: draws["beta"][..., position] for name, position in gaps.items()}

    def review(self, posterior: Posterior) -> Diagnostics:
        found = Diagnostics(notes=self.notes)
        return found + self.coverage.review(self.layout.encoder, self.terms == "smooth") if self.coverage else found

    def update(self, fit: Fit, data: Data, context: Context) -> Fit:
        """It builds on the rows' evidence and not on `fit`'s posterior, so `fit`'s verdict has no bearing."""
        self._refuse_unmatched_priors()
        began = perf_counter()
        kept = replace(self.evidence.weighted(1 - self.forget), rows=self.evidence.rows * (1 - self.forget))
        scenario = self._nudged(kept, data)
        scenario = scenario or self._absorb(kept, data)._revisit(kept, self.remainder, data, 1 - self.forget)
        outcome = scenario.filtered()
        diagnostics = outcome.diagnostics + scenario.review(outcome.posterior)
        return type(fit)(outcome.posterior, diagnostics, Online(), scenario, None, context, perf_counter() - began)

    def filtered(self) -> Outcome:
        """The Gaussian posterior of all the rows seen so far."""
        self._refuse_unmatched_priors()
        given = arguments.matched(self.priors, self.layout)
        with threads_for(len(self.layout.spreads)):
            untuned = given and self.remainder is None  # terms are chosen under the model's own priors
            evidence = tuned(self.layout, self.evidence, given) if untuned else self.evidence
            return gaussian(Prior(self.layout, evidence, given), self.remainder, self.family.noisy)

    def explain(self, posterior: Posterior, data: Data, level: float) -> pd.DataFrame:
        """Each term's share of each row's predictor (log amount or log odds), indexed by row and term."""
        belief, layout = self.belief(posterior), self.layout
        return pd.concat(
            explanation.shares(belief, layout, layout.encoder.encode(table), table.index, level)
            for table in in_order(data, _BATCH_ROWS)
        )

    def effect_curves(self, posterior: Posterior, level: float = 0.9) -> dict[str, pd.DataFrame]:
        """By term, its mean, sd, lower and upper over its column's own values, or over a pair's."""
        return explanation.effect_curves(self.belief(posterior), self.layout, level)

    def belief(self, posterior: Posterior) -> Belief:
        return Belief.of(posterior, self.layout, self.evidence.scales)

    def predictor(self, posterior: Posterior, data: Data) -> tuple[pd.Index, np.ndarray, np.ndarray]:
        """The rows' index, and the mean and sd of each one's predictor."""
        belief, indexes, parts = self.belief(posterior), [], []
        width = 1 + len(self.layout.encoder.numbers) + len(self.layout.encoder.categories)
        for table in in_order(data, _BATCH_CELLS // width):  # as long as may be, since each looks its ids up again
            indexes.append(table.index)
            parts.append(belief.predictor(self.layout, self.layout.encoder.encode(table)))
        mean, sd = np.hstack(parts)
        return indexes[0].append(indexes[1:]) if indexes[1:] else indexes[0], mean, sd

    def observed(self, data: Data) -> np.ndarray:
        return self.response(column(data.load(self.target) if isinstance(data, Batches) else data, self.target))

    def outcomes(self, data: Data) -> np.ndarray:
        """Each row's target, in the units of `predict`."""
        return self.observed(data)

    def _features(self, table: pd.DataFrame) -> tuple[Encoder, list[str], list[str]]:
        """The encoder, and the exact names of the groups and slopes."""
        try:
            target = find_column(table, self.target)
        except InputError as error:
            raise InputError(f"Name the column to predict with target=. {error}") from None
        if len(table) < FEWEST_ROWS:
            raise InputError(f"A regression needs at least {FEWEST_ROWS} rows, and the table has {len(table)}.")
        categorical, ignore = [*self.categorical, *self.groups], [target, *self.ignore]
        if self.time and loose(self.time) not in map(loose, categorical):
            ignore.append(self.time)
        encoder = Encoder.learn(table, ignore, self.categorical, self.groups)
        if len(encoder.numbers) > MOST_NUMBERS:
            raise InputError(
                f"There are {len(encoder.numbers):,} columns of numbers; the limit is {MOST_NUMBERS:,}. "
                "Ignore some, or use gene_expression, which is made for wide tables."
            )
        groups, slopes = (
            [str(find_column(table, name)) for name in dict.fromkeys(each)] for each in (self.groups, self.slopes)
        )
        if slopes and not groups:
            raise InputError("slopes differ from group to group, so name the groups' column with groups=.")
        for kind, wanted, known in (
            ("group", groups, encoder.categories),
            ("numeric feature", slopes, encoder.numbers),
        ):
            if absent := sorted(set(wanted) - {each.name for each in known}):
                raise unknown(kind, absent[0], (each.name for each in known))
        return encoder, groups, slopes

    def _problem(self, table: pd.DataFrame) -> Problem:
        rows = self.layout.encoder.encode(table)
        design = arguments.design(Prior(self.layout, self.evidence), rows, gaussian=self.family.noisy)
        return Problem.of(self, table, self.model(), design, torch.tensor(self.observed(table)))

    def _absorb(self, evidence: Evidence, data: Data) -> Self:
        """This scenario with `evidence` and then `data` learned, its new levels included."""
        layout, given, coverage = self.layout, arguments.matched(self.priors, self.layout), self.coverage
        for table in self._batches(data):
            encoder, rows = layout.encoder.grow(table)
            layout = replace(layout, encoder=encoder)
            coverage = coverage and coverage.plus(encoder, table, rows, self.terms == "smooth")
            prior = Prior(layout, evidence.grown(layout, given), given)
            rounds = 1 if self.family.noisy else 4  # a Gaussian likelihood is its own quadratic
            with threads_for(len(encoder.numbers)):
                evidence, _ = settle(prior, rows, self.observed(table), self.family, rounds=rounds)
        return replace(self, learned=(layout, evidence), coverage=coverage)

    def _nudged(self, past: Evidence, data: Data) -> Self | None:
        """With a few yes/no rows added by expansion alone, which saves Newton's pass. None if that will not do."""
        if self.family.noisy or self.remainder is None or self.coverage is None or isinstance(data, Batches):
            return None
        if len(data) > min(self._batch_rows, self.remainder.rows / 2):
            return None
        encoder, rows = self.layout.encoder.grow(data)
        layout, y = replace(self.layout, encoder=encoder), self.observed(data)
        given = arguments.matched(self.priors, layout)
        with threads_for(len(encoder.numbers)):
            past = past.grown(layout, given)
            if past.apart:
                return None
            before = self.remainder.carried(past.joint, 1 - self.forget)
            guess = extrapolated(Prior(layout, past, given), rows, y)
            evidence, remainder = reexpanded(guess, past, before, lambda: [(rows, y)], past.scales)
        if remainder is None:
            return None
        coverage = self.coverage.plus(encoder, data, rows, self.terms == "smooth")
        return replace(self, learned=(layout, evidence), remainder=remainder, coverage=coverage)

    def _revisit(self, past: Evidence, before: Remainder | None, data: Data, weight: float = 1.0) -> Self:
        """This scenario after a second look at `data`, which it has just added to `past`.

        Only sampled scales move: the others are part of the model that every method fits.
        """
        layout = self.layout
        if before is None or self.evidence.apart or arguments.unmatched(self.priors, layout):
            return replace(self, remainder=None)
        prior = Prior(layout, self.evidence, arguments.matched(self.priors, layout))
        before, free = (
            before.carried(self.evidence.joint, weight),
            [each.name for each in layout.effects if each.sampled],
        )

        def rows() -> Iterator[tuple[Encoded, np.ndarray]]:
            return ((layout.encoder.encode(each), self.observed(each)) for each in in_order(data, self._batch_rows))

        remainder: Remainder | None
        with threads_for(len(layout.spreads)):
            if self.family.noisy:
                y = self.observed(data)
                remainder = replace(before, rows=before.rows + len(y), squares=before.squares + float(y @ y))
                evidence = with_exact_noise(prior, remainder, free)
            else:
                evidence, remainder = reexpanded(prior, past.grown(layout, prior.given), before, rows, free)
        return replace(self, learned=(layout, evidence), remainder=remainder)

    def _refuse_unmatched_priors(self) -> None:
        if sites := arguments.unmatched(self.priors, self.layout):
            raise Unsupported(
                f"online and update cannot honour the prior on {', '.join(sites)}: they take only a Normal on weights "
                "and a LogNormal on a category's scale. Give one of those, or fit the rows (or a sample) with nuts."
            )

    @property
    def _batch_rows(self) -> int:
        return min(_BATCH_ROWS, _BATCH_CELLS // len(self.evidence.information))

    def _batches(self, data: Data) -> Iterator[pd.DataFrame]:
        """In random order, since a Gaussian that has seen only one kind of row misjudges the next."""
        return shuffled(data, self._batch_rows, *self.groups[:1])
