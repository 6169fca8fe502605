"""What a fit of the user's own model keeps of its problem, taken as the fit ends."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from pyrometer.collector import uncollected
from pyrometer.errors import InputError
from pyrometer.inference.method import Context
from pyrometer.inference.posterior import Posterior, Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.state.snapshot import snapshot
from pyrometer.inference.state.turns import turn
from pyrometer.inference.svi.approximation import Approximation
from pyrometer.inference.workflow.forward import first_draw
from pyrometer.inference.workflow.predictive import pointwise
from pyrometer.inference.workflow.probing import Probe, projected
from pyrometer.inference.workflow.roster import Roster


@dataclass(frozen=True)
class Checksum:
    """Each observed site's log likelihood at one draw, which shows a change that no snapshot could prevent."""

    values: Mapping[str, Tensor]
    params: Sites
    context: Context
    totals: dict[str, float] = field(default_factory=dict)

    def totals_of(self, problem: Problem) -> dict[str, float]:
        with self.context.isolated(), torch.no_grad(), uncollected():
            found = pointwise(problem, self.values, self.params, self.context)[1]
        return {name: float(projected(each, 0)) for name, each in found.items()}

    def changed(self, problem: Problem) -> list[str]:
        now = self.totals_of(problem)
        return [
            name
            for name, total in self.totals.items()
            if not np.isclose(now.get(name, np.inf), total, rtol=1e-9, atol=0, equal_nan=True)
        ]


class Memory:
    """`problem` is a snapshot. The roster is made from it on first use, as that would slow a small fit."""

    def __init__(
        self, roster: Roster | None = None, checksum: Checksum | None = None, problem: Problem | None = None
    ) -> None:
        self._roster, self.checksum, self.problem = roster, checksum, problem

    @classmethod
    def of(cls, problem: Problem, posterior: Posterior, params: Sites, context: Context) -> "Memory":
        one = posterior.settle() if isinstance(posterior, Approximation) else posterior.draws()
        checksum = Checksum(first_draw(one, context.device), params, context)
        for each, is_whole in (snapshot(problem), (problem, False)):
            with suppress(Exception):  # the fit stands, and predict will ask where it would have needed the roster
                checksum.totals.update(checksum.totals_of(each))
                return cls(None if is_whole else _roster(each, checksum), checksum, each)
        return cls(problem=problem)

    @property
    def roster(self) -> Roster | None:
        with turn(), suppress(Exception):
            if self._roster is None and self.problem and self.checksum and not self.checksum.changed(self.problem):
                self._roster = _roster(self.problem, self.checksum)
        return self._roster

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Memory, (self.roster, self.checksum)  # pickle knows a function by its name, and so not its copy

    def taken_home(self, problem: Problem) -> "Memory":
        """For a fit that another process made."""
        return Memory(self.roster, self.checksum, snapshot(problem)[0])

    def require_unchanged(self, problem: Problem) -> None:
        for name in self.checksum.changed(problem) if self.checksum else ():
            raise InputError(
                f"The data or the model behind {name!r} has changed since the fit, so its log likelihood would be "
                "wrong. Give the problem as it was fitted: fit.to_arviz(problem)."
            )


def _roster(problem: Problem, checksum: Checksum) -> Roster:
    context = checksum.context
    with context.isolated(), torch.inference_mode(False), torch.no_grad():
        return Roster.of(Probe(problem.to(context.device), checksum.params, context, checksum.values))
