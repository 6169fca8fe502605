"""A click stream in, click probabilities out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from pyrometer.data.batches import Data
from pyrometer.data.columns import loose
from pyrometer.data.records import stored
from pyrometer.errors import InputError, Unsupported
from pyrometer.inference.posterior import Draws, Posterior, Sites
from pyrometer.inference.problem import Problem
from pyrometer.models.ctr import model
from pyrometer.models.ctr.segments import segmented
from pyrometer.models.ctr.simulate import simulate
from pyrometer.models.regression.yes_no import YesNoRegression
from pyrometer.models.segments.labels import memberships, relabelled


@stored("ctr")
@dataclass(frozen=True, eq=False)
class ClickThrough(YesNoRegression):
    """Click probabilities with effects for each user, which keep learning from new rows.

    segments: if 2 or more, each level of the first of `groups` belongs to one of so many latent segments.
    """

    name = "ctr"

    target: str = "clicked"
    segments: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.segments, int | np.integer) and (self.segments == 0 or self.segments >= 2)):
            raise InputError(f"segments is 0 for none, or a count of 2 or more, not {self.segments!r}.")

    def simulate(self, seed: int) -> Problem:
        groups, slopes = (self.groups, self.slopes) if self.groups else (["user"], self.slopes or ["discount"])
        return replace(self, time=self.time or "time", groups=groups, slopes=slopes).encode(simulate(seed))

    def encode(self, data: Data) -> Problem:
        if self.segments and not self.groups:
            raise InputError("segments are of users, so name the users' column with groups=.")
        return super().encode(data)

    def program(self) -> Callable[..., None]:
        return model.logistic

    def variant(self, program: Callable[..., None]) -> Callable[..., None]:
        return partial(segmented, program, self._personal(), self.segments) if self.segments else program

    def aligned(self, posterior: Posterior) -> Posterior:
        return Draws(self._sorted(posterior.draws())) if self.segments else posterior

    def identified(self, draws: Sites) -> Sites:
        named = super().identified(self._sorted(draws) if self.segments else draws)
        return {site: values for site, values in named.items() if site != "segment"}

    def memberships(self, posterior: Posterior) -> pd.DataFrame:
        """Each user's probability of being in each segment."""
        if not self.segments:
            raise Unsupported("This fit has no segments. Fit it with segments=2 or more.")
        users = self.formula.encoder.categories[self._user_column()]
        labels = posterior.draws()["segment"]
        return memberships(labels, self.segments, pd.Index(users.levels, name=users.name))

    def online_fault(self) -> str | None:
        fault = "A Gaussian cannot carry segments. Fit all the rows with gumbel or nuts, or leave segments out."
        return fault if self.segments else super().online_fault()

    def _sorted(self, draws: Sites) -> Sites:
        centres = [f"{name}.centres" for name in self._personal()]
        return relabelled(draws, np.stack([draws[site] for site in centres], -1), ["segment_shares", *centres])

    def _user_column(self) -> int:
        return [loose(each.name) for each in self.formula.encoder.categories].index(loose(self.groups[0]))

    def _personal(self) -> list[str]:
        return [effect.name for effect in self.formula.effects if effect.column == self._user_column()]
