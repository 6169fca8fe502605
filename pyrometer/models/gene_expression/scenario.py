"""The `gene_expression` scenario."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch

from pyrometer.data.columns import as_numbers, column, names
from pyrometer.data.records import stored
from pyrometer.data.splits import Split, split_at_random
from pyrometer.diagnostics import scores
from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.errors import InputError
from pyrometer.inference.gibbs import Gibbs
from pyrometer.inference.method import Context, Method
from pyrometer.inference.posterior import Posterior, Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.scenario import Baseline, Scenario
from pyrometer.models.gaussian import COLUMNS, Gaussians, point_scores
from pyrometer.models.gene_expression import model, simulate
from pyrometer.models.gene_expression.conditionals import SCALES, HorseshoeChains, assumed
from pyrometer.models.gene_expression.matrix import Matrix
from pyrometer.models.restatement import Values, departures, gaussians, laws_at
from pyrometer.models.summaries import once

FEWEST_SAMPLES = 5
_BATCH = 128  # rows predicted at once, whose draws then stay in the cache


@stored("gene_expression")
@dataclass(frozen=True)
class GeneExpression(Scenario):
    """Which of thousands of genes drive a trait, by sparse regression on few samples.

    target: the trait's column. All others are genes, bar those in `ignore` and one that names the samples.
    expected_genes: a guess at how many genes matter, which sets the prior's sparsity.
    """

    name: ClassVar[str] = "gene_expression"
    compared: ClassVar[tuple[str, ...]] = ("normal", "gibbs")
    target: str = "y"
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    expected_genes: float = 10
    priors: Mapping[str, Any] | None = None
    matrix: Matrix | None = field(default=None, repr=False)
    centre: float = field(default=0.0, repr=False)
    scale: float = field(default=1.0, repr=False)

    def __post_init__(self) -> None:
        if not 0 < self.expected_genes < np.inf:
            raise InputError(f"expected_genes must be above 0, such as 10, not {self.expected_genes!r}.")

    def simulate(self, seed: int) -> Problem:
        return self.encode(simulate.expression(seed)[0].rename(columns={"y": self.target}))

    def encode(self, data: pd.DataFrame) -> Problem:
        y = self._target(data)
        if len(y) < FEWEST_SAMPLES or not np.ptp(y):
            raise InputError(f"Column {self.target!r} must vary over at least {FEWEST_SAMPLES} rows, one a sample.")
        matrix = Matrix.learn(data, [self.target, *names(self.ignore)], names(self.categorical))
        learned = replace(self, matrix=matrix, centre=float(y.mean()), scale=float(y.std()))
        x, standard = torch.from_numpy(matrix(data)), torch.from_numpy((y - learned.centre) / learned.scale)
        return Problem.of(learned, data, model.horseshoe, x, standard, self.expected_genes)

    def split(self, data: pd.DataFrame, share: float, seed: int) -> Split:
        return split_at_random(data, share, seed)

    def predict(self, posterior: Posterior, data: pd.DataFrame, level: float) -> pd.DataFrame:
        assert self.matrix
        batches = np.array_split(self.matrix(data), 1 + len(data) // _BATCH)
        return pd.DataFrame(np.vstack([self._law(posterior, x).summary(level) for x in batches]), data.index, COLUMNS)

    def score(self, posterior: Posterior, data: pd.DataFrame) -> pd.Series:
        y = self._target(data)
        elpd = scores.elpd(self._predictive(posterior, data).log_density(y))
        return pd.Series(point_scores(y, self.predict(posterior, data, 0.9)) | {"elpd": elpd})

    def outcomes(self, data: pd.DataFrame) -> np.ndarray:
        return self._target(data)

    def pit(self, posterior: Posterior, data: pd.DataFrame) -> np.ndarray:
        return self._predictive(posterior, data).cdf(self._target(data))

    def baseline(self, train: pd.DataFrame, test: pd.DataFrame) -> Baseline:
        from sklearn.linear_model import LassoLarsCV

        assert self.matrix
        lasso = LassoLarsCV(cv=min(5, len(train))).fit(self.matrix(train), self._target(train))
        return Baseline("lasso", pd.Series({"rmse": scores.rmse(self._target(test), lasso.predict(self.matrix(test)))}))

    def identified(self, draws: Sites) -> Sites:
        """All but the local scales, which have no variance and reach the data only through `beta`."""
        return {name: draws[name] for name in ("intercept", "beta", *SCALES)}

    def review(self, posterior: Posterior) -> Diagnostics:
        unused = self.matrix.unused if self.matrix else {}
        return Diagnostics(notes=tuple(f"Column {name!r} was left out: {why}." for name, why in unused.items()))

    @property
    def methods(self) -> Mapping[str, Method]:
        return {"auto": Gibbs()}

    def conditionals(self, problem: Problem, context: Context) -> HorseshoeChains | None:
        (x, y, _), laws = problem.args, laws_at({}, problem.model, *problem.args)
        priors = {name: laws[name] for name in SCALES if name in laws}
        departed = departures(partial(assumed, x, priors), problem)
        return None if departed else HorseshoeChains(x.numpy(), y.numpy(), priors, context)

    def _target(self, data: pd.DataFrame) -> np.ndarray:
        return as_numbers(column(data, self.target))

    def _predictive(self, posterior: Posterior, data: pd.DataFrame) -> Gaussians:
        assert self.matrix
        return self._law(posterior, self.matrix(data))

    def _law(self, posterior: Posterior, x: np.ndarray) -> Gaussians:
        draws = once(posterior, "coefficients", lambda: _coefficients(posterior))
        law = gaussians(laws_at(draws, model.horseshoe, torch.from_numpy(x).float()), "y")
        return Gaussians(self.centre + self.scale * law.means, self.scale * law.noise)


def _coefficients(posterior: Posterior) -> Values:
    """Without the scales, from which the model would work out a variance for every gene at every draw."""
    beta, intercept, noise = (torch.tensor(posterior.pooled(name, 1000)) for name in ("beta", "intercept", "noise"))
    return {"beta": beta.float(), "intercept": intercept.reshape(-1, 1).double(), "noise": noise.reshape(-1, 1)}
