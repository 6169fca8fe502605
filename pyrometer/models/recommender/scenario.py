"""The `recommender` scenario."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch

from pyrometer.data.columns import as_numbers, column, has_column
from pyrometer.data.records import stored
from pyrometer.data.splits import Split, split_at_random
from pyrometer.density.priors import WithPriors
from pyrometer.diagnostics import scores
from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.errors import InputError
from pyrometer.inference.fit import Fit
from pyrometer.inference.gibbs import Gibbs
from pyrometer.inference.method import Context, Method
from pyrometer.inference.posterior import Posterior, Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.scenario import Baseline, Scenario
from pyrometer.inference.state.devices import Mover
from pyrometer.inference.svi.method import SVI
from pyrometer.models.gaussian import COLUMNS, Gaussians, point_scores
from pyrometer.models.recommender import model, simulate
from pyrometer.models.recommender.baseline import least_squares
from pyrometer.models.recommender.catalogue import Catalogue, Ids
from pyrometer.models.recommender.conditionals import FactorChains
from pyrometer.models.recommender.conjugate import SIDES, check_form
from pyrometer.models.recommender.factors import review_factors
from pyrometer.models.recommender.files import read_ratings
from pyrometer.models.recommender.fold_in import fold_in
from pyrometer.models.recommender.traits import LOCAL, Traits, paired_laws
from pyrometer.models.summaries import once

RANK, MOST_RANK = 10, 100
PROBES = 40  # pairs whose predictions stand for the fit in checks and comparisons
MANY_TRAITS = 2000
BATCH = 128  # rows predicted at once, whose draws then stay in the cache
USUAL_NAMES = {
    "user": ("user", "user_id", "customer", "customer_id"),
    "item": ("item", "item_id", "movie_id", "movie", "product", "product_id"),
    "target": ("rating", "score", "stars"),
}


@stored("recommender")
@dataclass(frozen=True)
class Recommender(Scenario):
    """What each user would think of each item, by Bayesian matrix factorisation.

    user, item, target: the columns of ids and of ratings. Left out, they are found under their usual names.
    rank: factors for each user and item. Left out, 10, or the simulator's own.
    """

    name: ClassVar[str] = "recommender"
    compared: ClassVar[tuple[str, ...]] = ("normal", "gibbs")
    user: str | None = None
    item: str | None = None
    target: str | None = None
    rank: int | None = None
    priors: Mapping[str, Any] | None = None
    catalogue: Catalogue | None = field(default=None, repr=False)
    centre: float = field(default=0.0, repr=False)
    scale: float = field(default=1.0, repr=False)
    bounds: tuple[float, float] = field(default=(0.0, 0.0), repr=False)

    def __post_init__(self) -> None:
        if self.rank is not None and not (isinstance(self.rank, int | np.integer) and 1 <= self.rank <= MOST_RANK):
            raise InputError(f"rank must be a whole number from 1 to {MOST_RANK}, not {self.rank!r}.")

    @property
    def known(self) -> Catalogue:
        assert self.catalogue, "encode comes first"
        return self.catalogue

    def traits(self, posterior: Posterior) -> Traits:
        return once(posterior, "traits", lambda: Traits(posterior, self._model, self.known, self.rank or RANK))

    @property
    def _model(self) -> WithPriors:
        return WithPriors(model.factorisation, self.priors or {})

    def read(self, source: Any) -> pd.DataFrame:
        return read_ratings(source, [self.user or "user", self.item or "item", self.target or "rating"])

    def simulate(self, seed: int) -> Problem:
        table = simulate.ratings(seed)[0]
        table.columns = pd.Index([self.user or "user", self.item or "item", self.target or "rating"])
        return replace(self, rank=self.rank or simulate.RANK).encode(table)

    def encode(self, data: pd.DataFrame) -> Problem:
        columns = [self._column(data, role) for role in USUAL_NAMES]
        if len({cells.name for cells in columns}) < len(columns):
            raise InputError("user, item and target must name three different columns.")
        (users, user), (items, item), rating = (Ids.learn(columns[0]), Ids.learn(columns[1]), as_numbers(columns[2]))
        if not np.ptp(rating):
            raise InputError(f"Every rating in {columns[2].name!r} is {rating[0]:g}. Add ratings that differ.")
        centre, scale, rank = float(rating.mean()), float(rating.std()), int(self.rank or RANK)
        learned = replace(
            self,
            **{role: cells.name for role, cells in zip(USUAL_NAMES, columns, strict=True)},
            rank=rank,
            catalogue=Catalogue.of(users, items, user, item),
            centre=centre,
            scale=scale,
            bounds=(float(rating.min()), float(rating.max())),
        )
        indices = map(torch.from_numpy, (user, item))
        *activity, standard = (
            torch.tensor(each) for each in (users.activity, items.activity, (rating - centre) / scale)
        )
        return Problem.of(learned, data, model.factorisation, *indices, *activity, rank, standard)

    def split(self, data: pd.DataFrame, share: float, seed: int) -> Split:
        return split_at_random(data, share, seed)

    def predict(self, posterior: Posterior, data: pd.DataFrame, level: float) -> pd.DataFrame:
        summary = np.empty((len(data), len(COLUMNS)))
        for rows, part in self._batches(posterior, data):
            summary[rows] = part.summary(level)
        return self.table(summary, data.index)

    def table(self, summary: np.ndarray, index: pd.Index) -> pd.DataFrame:
        """A summary of standardised ratings in their own units, and within the range that they took."""
        values, places = summary * self.scale, COLUMNS.get_indexer(["mean", "lower", "upper"])
        values[:, places] = np.clip(values[:, places] + self.centre, *self.bounds)
        return pd.DataFrame(values, index, COLUMNS)

    def score(self, posterior: Posterior, data: pd.DataFrame) -> pd.Series:
        rating = self._ratings(data)
        standard = (rating - self.centre) / self.scale
        total = sum(
            scores.elpd(p.log_density(standard[at])) * len(rating[at]) for at, p in self._batches(posterior, data)
        )
        elpd = total / len(rating) - np.log(self.scale)
        return pd.Series(point_scores(rating, self.predict(posterior, data, 0.9)) | {"elpd": elpd})

    def outcomes(self, data: pd.DataFrame) -> np.ndarray:
        return self._ratings(data)

    def pit(self, posterior: Posterior, data: pd.DataFrame) -> np.ndarray:
        standard = (self._ratings(data) - self.centre) / self.scale
        chances = np.empty(len(data))
        for rows, part in self._batches(posterior, data):
            chances[rows] = part.cdf(standard[rows])
        return chances

    def baseline(self, train: pd.DataFrame, test: pd.DataFrame) -> Baseline:
        standard, sizes = (
            (self._ratings(train) - self.centre) / self.scale,
            (len(self.known.users), len(self.known.items)),
        )
        with torch.random.fork_rng([]):
            predicted = least_squares(self._places(train), standard, self._places(test), sizes, self.rank or RANK)
        rmse = scores.rmse(self._ratings(test), np.clip(self.centre + self.scale * predicted, *self.bounds))
        return Baseline("least squares", pd.Series({"rmse": rmse}))

    def identified(self, draws: Sites) -> Sites:
        """Factors rotate and biases shift, but the mean rating of a pair does neither."""
        random = np.random.default_rng(0)
        user, item = (random.integers(len(ids), size=PROBES) for ids in (self.known.users, self.known.items))
        places = dict(zip(LOCAL, (user, item, user), strict=True))
        probed = {name: each[:, :, places.get(name)] for name, each in draws.items()}
        mean = paired_laws(self._model, probed)["rating"].mean.numpy()
        noise = draws["noise"] * np.sqrt((1 / draws["steadiness"]).mean(-1))
        return {"mean_rating": self.centre + self.scale * mean, "rating_noise": self.scale * noise}

    def review(self, posterior: Posterior) -> Diagnostics:
        return review_factors(self.traits(posterior), self.known)

    @property
    def methods(self) -> Mapping[str, Method]:
        """A large guide starts from small, scattered factors, since at the mode the scales collapse."""
        large = (len(self.known.users) + len(self.known.items)) * (1 + (self.rank or RANK)) >= MANY_TRAITS
        init = {f"{side}_scale": torch.tensor(0.3) for side in SIDES}
        return {"auto": Gibbs(), "svi": SVI(init=init, init_scale=0.2, particles=1, steps=1500) if large else SVI()}

    def conditionals(self, problem: Problem, context: Context) -> FactorChains | None:
        args = problem.to(context.device).args
        priors, departed = check_form(self._model, args[4])
        return None if departed else FactorChains(args, Mover(context.device)(priors), context)

    def update(self, fit: Fit, data: pd.DataFrame, context: Context) -> Fit:
        began, rating = perf_counter(), self._ratings(data)
        users, user = self.known.users.joined(self._column(data, "user"))
        items, item = self.known.items.joined(self._column(data, "item"))
        pairs = (np.concatenate(parts) for parts in zip(self.known.pairs(), (user, item), strict=True))
        catalogue = Catalogue.of(users, items, *pairs)
        seed = [context.seed, len(catalogue.rated), len(rating)]  # so that each update has its own noise
        standard = (rating - self.centre) / self.scale
        posterior = fold_in(self.traits(fit.posterior), self.known, catalogue, (user, item), standard, seed)
        bounds = min(self.bounds[0], float(rating.min())), max(self.bounds[1], float(rating.max()))
        scenario = replace(self, catalogue=catalogue, bounds=bounds)
        # The draws are the parent's, moved, so its faults remain. Its figures describe other draws.
        found = Diagnostics(fit.diagnostics.without("unchecked").problems) + scenario.review(posterior)
        found += check(
            False,
            "unchecked",
            "Ratings were folded in with the learned priors and each user's noise held as they were, and without the "
            "earlier ratings that cannot be checked. Judge it by evaluate on new ratings, or fit them all afresh.",
        )
        seconds = perf_counter() - began
        return replace(
            fit,
            posterior=posterior,
            diagnostics=found,
            scenario=scenario,
            problem=None,
            seconds=seconds,
            check_seconds=0.0,
        )

    def _column(self, data: pd.DataFrame, role: str) -> pd.Series:
        name = getattr(self, role)
        if name is None:
            name = next((usual for usual in USUAL_NAMES[role] if has_column(data, usual)), None)
        if name is None:
            raise InputError(f"Which column is the {role}? Give {role}= as one of {', '.join(map(str, data.columns))}.")
        return column(data, name)

    def _ratings(self, data: pd.DataFrame) -> np.ndarray:
        return as_numbers(self._column(data, "target"))

    def _places(self, data: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        return self.known.users.find(self._column(data, "user")), self.known.items.find(self._column(data, "item"))

    def _batches(self, posterior: Posterior, data: pd.DataFrame) -> Iterator[tuple[np.ndarray, Gaussians]]:
        """In order of user, so that a batch reads few users' draws."""
        (user, item), traits = self._places(data), self.traits(posterior)
        for rows in np.array_split(user.argsort(kind="stable"), 1 + len(data) // BATCH):
            yield rows, traits.ratings(user[rows], traits.item.at(item[rows], traits.normals[1]))
