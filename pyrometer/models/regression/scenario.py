"""What the regression scenarios share: from a table to a problem, and from a posterior to its terms."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from time import perf_counter
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np
import pandas as pd
from scipy import sparse
from torch.distributions import Distribution, Normal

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
from pyrometer.models.regression import explanation
from pyrometer.models.regression.families import tensor
from pyrometer.models.regression.model import Conditioned, Model
from pyrometer.models.regression.moments import WHOLE, Moments
from pyrometer.models.regression.online.expansion import Remainder, extrapolated, reexpanded, with_exact_noise
from pyrometer.models.regression.online.method import Online, judged, too_long
from pyrometer.models.regression.online.newton import empirical_bayes, threads_for
from pyrometer.models.regression.online.quadratic import GaussianPosterior, Quadratic
from pyrometer.models.regression.terms import selection
from pyrometer.models.regression.terms.formula import Formula
from pyrometer.models.regression.terms.review import Coverage, notes
from pyrometer.models.summaries import once

FEWEST_ROWS = 3
MOST_NUMBERS = 2000
SELECTION_ROWS = 100_000  # a longer table has its terms chosen on a sample, and is fitted online by default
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

    family: ClassVar[type[Distribution]]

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
    learned: tuple[Formula, Quadratic] | None = field(default=None, repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)
    long: bool = field(default=False, repr=False)
    remainder: Remainder | None = field(default=None, repr=False)
    coverage: Coverage | None = field(default=None, repr=False)
    fingerprint: np.ndarray | None = field(default=None, repr=False)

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
    def centre_and_spread(self, y: np.ndarray) -> tuple[float, float]:
        """The predictor's typical value and spread. Refuses a target with nothing to learn from."""

    @abstractmethod
    def program(self) -> Callable[..., None]:
        """The Pyro model."""

    def variant(self, program: Callable[..., None]) -> Callable[..., None]:
        """`program` under such other priors as the scenario's options ask for."""
        return program

    @property
    def formula(self) -> Formula:
        assert self.learned is not None
        return self.learned[0]

    @cached_property
    def model(self) -> Model:
        """The program as predictions and updates read it, checked against what they restate."""
        model = Model(self.program(), self.family, self.formula, self.priors or {})
        model.check(self.fingerprint)
        return model

    @cached_property
    def gaussian(self) -> GaussianPosterior:
        assert self.learned is not None
        return GaussianPosterior(self.model, self.learned[1])

    def read(self, source: Any) -> Data:
        return read_batches(source)

    def split(self, data: Data, share: float, seed: int) -> tuple[Data, Data]:
        name = self.time or self.target
        table = data.load(name).reset_index(drop=True) if isinstance(data, Batches) else data
        if self.time:
            train, test = split_by_time(table, self.time, share)
        else:
            strata = None if self.family is Normal else self.observed(table)
            train, test = split_at_random(table, share, seed, strata)
        return (data.take(train.index), data.take(test.index)) if isinstance(data, Batches) else (train, test)

    def encode(self, data: Data) -> Problem:
        table = sample(data, SELECTION_ROWS, *self.groups[:1])
        encoder, groups, slopes = self._features(table)
        rows, y = encoder.encode(table), self.observed(table)
        with threads_for(len(encoder.numbers)):
            curves = selection.smooth_curves(encoder, rows) if self.terms == "smooth" else ()
            effects = selection.level_effects(encoder, groups, slopes)
            model = Model(self.program(), self.family, Formula(encoder, curves, effects, *self.centre_and_spread(y)))
            model.check()
            chosen = selection.select(model, rows, y, self.pairs if curves else 0)
            scenario = replace(self, learned=(chosen.model.formula, chosen.quadratic), notes=notes(encoder, rows, y))
        coverage, long = Coverage.of(encoder, table), len(data) > len(table)
        scenario = replace(scenario, long=long, coverage=coverage, fingerprint=model.fingerprint)
        width = sum(len(curve.loadings) for curve in scenario.formula.curves) + table.shape[1]
        whole = not long or (not isinstance(data, Batches) and len(data) * width <= MOST_CELLS)
        if self.priors:  # refuse a prior that fits no site, or no method, before the long pass
            scenario._problem(table.iloc[:FEWEST_ROWS], chosen)
        if not whole:
            scenario._require_online()
        prior = GaussianPosterior.of_no_rows(scenario.model, chosen.quadratic)
        if long:
            scenario = scenario._first_pass(prior, data)
        rest = data if long else table
        scenario = scenario._second_pass(prior, Remainder.none(prior.quadratic.joint), rest)
        if whole:
            return scenario._problem(cast(pd.DataFrame, rest))
        problem = Problem(too_long, len(data))
        problem.scenario, problem.data = scenario, data
        return problem

    def default_method(self) -> Method | None:
        large = self.long or sum(self.formula.sizes.values()) > MOST_SAMPLED
        return Online() if large and not self.online_fault() else None

    def online_fault(self) -> str | None:
        """Why `online` and `update` cannot serve this model, if they cannot."""
        if not self.model.inexact:
            return None
        return (
            f"online and update cannot honour {', '.join(self.model.inexact)}: they take only a Normal on weights "
            "and a LogNormal on a category's scale, which must not depend on the rows. Give one of those, or fit the "
            "rows (or a sample) with nuts."
        )

    def identified(self, draws: Sites) -> Sites:
        """Slopes and effects under their columns' names, in place of the sites that they are made from."""
        named = {site: values for site, values in draws.items() if site != "beta" and not site.endswith(".raw")}
        count = len(self.formula.spreads)
        gaps = {f"{self.formula.encoder.numbers[j].name}.empty": count + i for i, j in enumerate(self.formula.gaps)}
        return named | {name: draws["beta"][..., position] for name, position in gaps.items()}

    def review(self, posterior: Posterior) -> Diagnostics:
        found = Diagnostics(notes=self.notes)
        return found + self.coverage.review(self.formula.encoder, self.terms == "smooth") if self.coverage else found

    def update(self, fit: Fit, data: Data, context: Context) -> Fit:
        """It builds on the rows' quadratic and not on `fit`'s posterior, so `fit`'s verdict has no bearing."""
        self._require_online()
        began, past, kept = perf_counter(), self.gaussian.quadratic, 1 - self.forget
        prior = GaussianPosterior(self.model, past.weighted(kept)).changed(rows=past.rows * kept)
        # For a few more rows, the second pass nearly always converges from a guess, which saves Newton's method.
        few = not self.model.noisy and self.remainder and len(data) <= min(self._batch_rows, self.remainder.rows / 2)
        for guess in (True, False) if few else (False,):
            scenario = self._first_pass(prior, data, guess)._second_pass(prior, self.remainder, data, kept, guess)
            if scenario.remainder:
                break
        outcome = scenario.filtered()
        diagnostics = outcome.diagnostics + scenario.review(outcome.posterior)
        return type(fit)(outcome.posterior, diagnostics, Online(), scenario, None, context, perf_counter() - began)

    def filtered(self) -> Outcome:
        """The Gaussian posterior of all the rows seen so far."""
        self._require_online()
        with threads_for(len(self.formula.spreads)):
            untuned = self.priors and self.remainder is None  # terms are chosen under the model's own priors
            return judged(self.gaussian.tuned() if untuned else self.gaussian, self.remainder)

    def explain(self, posterior: Posterior, data: Data, level: float) -> pd.DataFrame:
        """Each term's share of each row's predictor (log amount or log odds), indexed by row and term."""
        moments, encoder = self.moments(posterior), self.formula.encoder
        return pd.concat(
            explanation.shares(moments, self.model, encoder.encode(table), table.index, level)
            for table in in_order(data, _BATCH_ROWS)
        )

    def effect_curves(self, posterior: Posterior, level: float = 0.9) -> dict[str, pd.DataFrame]:
        """By term, its mean, sd, lower and upper over its column's own values, or over a pair's."""
        return explanation.effect_curves(self.moments(posterior), self.formula, level)

    def moments(self, posterior: Posterior) -> Moments:
        if isinstance(posterior, Moments):
            return posterior
        return once(posterior, "moments", lambda: Moments.of_draws(posterior, self.gaussian))

    def predictor(self, posterior: Posterior, data: Data) -> tuple[pd.Index, np.ndarray, np.ndarray]:
        """The rows' index, and the mean and sd of each one's predictor."""
        moments, indexes, parts = self.moments(posterior), [], []
        width = 1 + len(self.formula.encoder.numbers) + len(self.formula.encoder.categories)
        for table in in_order(data, _BATCH_CELLS // width):  # as long as may be, since each looks its ids up again
            indexes.append(table.index)
            parts.append(moments.terms(self.formula, self.formula.encoder.encode(table), {WHOLE: slice(None)}))
        mean, variance = np.hstack(parts)[..., 0]
        return indexes[0].append(indexes[1:]) if indexes[1:] else indexes[0], mean, np.sqrt(variance)

    def observed(self, data: Data) -> np.ndarray:
        return self.response(column(data.load(self.target) if isinstance(data, Batches) else data, self.target))

    def outcomes(self, data: Data) -> np.ndarray:
        """Each row's target, in the units of `predict`."""
        return self.observed(data)

    def plain_matrices(self, train: Data, test: Data) -> Iterator[tuple[sparse.csr_array, np.ndarray]]:
        """A point estimate's features and targets, of the training rows (a sample, if very many) and the test rows."""
        formula = cast(Regression, self if self.learned else self.encode(train).scenario).formula
        for data in (sample(train, 10 * SELECTION_ROWS), test):
            blocks = [formula.plain(formula.encoder.encode(table)) for table in in_order(data, SELECTION_ROWS)]
            yield sparse.vstack(blocks, "csr"), self.observed(data)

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

    def _problem(self, table: pd.DataFrame, gaussian: GaussianPosterior | None = None) -> Problem:
        gaussian, formula, (rows, y) = gaussian or self.gaussian, self.formula, self._encoded(table)
        sampled = {f"{effect.name}.scale": effect.site for effect in formula.effects if effect.sampled}
        values = formula.scale_sites(gaussian.quadratic.scales)
        values |= {} if "beta" in formula.sizes else {"beta": np.zeros(0)}
        fixed = {site: tensor(value) for site, value in values.items() if site not in sampled}
        centring = {site: tensor(gaussian.centring(site)) for site in sampled.values()}
        model = Conditioned(self.variant(self.model.program), fixed, centring, formula.spreads)
        arguments = map(tensor, (formula.features(rows), y.copy(), formula.centre, formula.unit))
        return Problem.of(self, table, model, *arguments, **self.model.arguments(rows))

    def _learned(self, posterior: GaussianPosterior, **changes: Any) -> Self:
        scenario = replace(self, learned=(posterior.model.formula, posterior.quadratic), **changes)
        vars(scenario).update(model=posterior.model, gaussian=posterior)  # new levels leave nothing more to check
        return scenario

    def _first_pass(self, posterior: GaussianPosterior, data: Data, guess: bool = False) -> Self:
        """This scenario with `data` added to `posterior`, its new levels included: by Newton's method, or as a `guess`.

        Batches come in random order, since a Gaussian that has seen only one kind of row misjudges the next.
        """
        coverage, rounds = self.coverage, 1 if self.model.noisy else 4  # a Gaussian likelihood is its own quadratic
        for table in shuffled(data, self._batch_rows, *self.groups[:1]):
            encoder, rows = posterior.model.formula.encoder.grow(table)
            coverage = coverage and coverage.plus(encoder, table, rows, self.terms == "smooth")
            with threads_for(len(encoder.numbers)):
                prior, y = posterior.grown(posterior.model.grown(encoder)), self.observed(table)
                posterior = extrapolated(prior, rows, y) if guess else empirical_bayes(prior, rows, y, None, rounds)[0]
        return self._learned(posterior, coverage=coverage)

    def _second_pass(
        self, prior: GaussianPosterior, before: Remainder | None, data: Data, weight: float = 1.0, untuned: bool = False
    ) -> Self:
        """This scenario after a second look at `data`, which it has just added to `prior`.

        Unless all are `untuned`, only sampled scales move: the others are part of the model that every method fits.
        """
        posterior, formula = self.gaussian, self.formula
        if before is None or posterior.quadratic.apart or self.model.inexact:
            return self._learned(posterior, remainder=None)
        before = before.carried(posterior.quadratic.joint, weight)
        free = list(prior.quadratic.scales) if untuned else [each.name for each in formula.effects if each.sampled]
        with threads_for(len(formula.spreads)):
            if not self.model.noisy:
                past, parts = prior.grown(self.model).quadratic, partial(in_order, data, self._batch_rows)
                posterior, remainder = reexpanded(posterior, past, before, lambda: map(self._encoded, parts()), free)
                return self._learned(posterior, remainder=remainder)
            y = self.observed(data)
            squares = before.squares + self.model.squares(y, np.zeros(1))
            sums = replace(before, rows=before.rows + len(y), squares=squares)
            return self._learned(with_exact_noise(posterior, sums, free), remainder=sums)

    def _encoded(self, table: pd.DataFrame) -> tuple[Encoded, np.ndarray]:
        return self.formula.encoder.encode(table), self.observed(table)

    def _require_online(self) -> None:
        if fault := self.online_fault():
            raise Unsupported(fault)

    @property
    def _batch_rows(self) -> int:
        return min(_BATCH_ROWS, _BATCH_CELLS // len(self.gaussian.quadratic.information))
