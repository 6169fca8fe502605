"""The method behind `update` and very long tables: the Gaussian posterior of the rows' running evidence."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from pyrometer.data.records import stored
from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.errors import Unsupported
from pyrometer.inference.method import Context, Method, Outcome
from pyrometer.inference.problem import Problem
from pyrometer.models.regression.evidence import Prior
from pyrometer.models.regression.layout import slices

ROWS_A_WEIGHT = 5  # the low end of the rules of thumb for a logistic regression's events per variable


@runtime_checkable
class Filtered(Protocol):
    def filtered(self) -> Outcome: ...


@stored("online")
@dataclass(frozen=True)
class Online(Method):
    """One pass over the rows in batches, each folded into a Gaussian by Newton's method.

    The pass is made as the table is encoded. It is close to exact where rows far outnumber weights. It breaks
    where the posterior is far from Gaussian, as for a level whose few rows are all no.
    """

    @property
    def name(self) -> str:
        return "online"

    def run(self, problem: Problem, context: Context) -> Outcome:
        if not isinstance(problem.scenario, Filtered):
            raise Unsupported("online serves only house_prices, ctr and credit_risk. Use auto or nuts.")
        return problem.scenario.filtered()


def review_gaussian(prior: Prior) -> Diagnostics:
    """Whether there are rows enough for a Gaussian to stand for the posterior, and one holds every weight."""
    evidence, (precision, _) = prior.evidence, prior.joint()
    freedom = 1 - precision * np.diag(prior.posterior()[1])
    pooled = {effect.site for effect in prior.layout.effects if effect.sampled}  # their prior keeps them normal
    used = float(sum(freedom[part].sum() for site, part in slices(evidence.joint).items() if site not in pooled))
    note = "This is a Gaussian posterior built batch by batch. It was not checked against a sampler."
    return (
        Diagnostics(notes=(note,), figures={"effective_weights": used})
        + check(
            evidence.rows >= ROWS_A_WEIGHT * used,
            "too_few_rows",
            f"There are too few rows to trust a Gaussian: the equal of {evidence.rows:.0f}, "
            f"for {used:.0f} effective weights. Fit all the rows with nuts.",
        )
        + check(
            not evidence.apart,
            "too_many_levels",
            f"There are too many levels in {', '.join(evidence.apart)} to track jointly, so the sds of "
            "weights and scales may be too small. Predictions are little affected: see evaluate on new rows. "
            "To read the weights, fit a sample of the levels with nuts.",
        )
    )


def too_long(rows: int) -> None:
    """Stands in for the model of a table that is never in memory at once."""
    raise Unsupported(
        f"This table of {rows:,} rows is read in batches, which only online (the default) does. "
        "For any other method give a sample of it."
    )
