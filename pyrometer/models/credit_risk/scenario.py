"""Applicants in, default probabilities out. The Pyro model is that of `ctr`."""

from collections.abc import Callable
from dataclasses import dataclass

from pyrometer.data.records import stored
from pyrometer.inference.problem import Problem
from pyrometer.models.credit_risk.simulate import simulate
from pyrometer.models.ctr import model
from pyrometer.models.regression.yes_no import YesNoRegression


@stored("credit_risk")
@dataclass(frozen=True, eq=False)
class CreditRisk(YesNoRegression):
    """Each applicant's probability of default, with an interval that triage can act on."""

    name = "credit_risk"

    target: str = "default"

    def simulate(self, seed: int) -> Problem:
        return self.encode(simulate(seed))

    def program(self) -> Callable[..., None]:
        return model.logistic
