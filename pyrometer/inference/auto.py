"""The cheapest method that passes its checks."""

from dataclasses import dataclass, replace
from typing import ClassVar

from pyrometer.data.records import stored
from pyrometer.errors import Unsupported
from pyrometer.inference.discrete.exact import Exact
from pyrometer.inference.gibbs import Gibbs
from pyrometer.inference.mcmc.metropolis import Metropolis
from pyrometer.inference.mcmc.nuts import NUTS
from pyrometer.inference.method import Context, Method, Outcome, explained
from pyrometer.inference.problem import Problem
from pyrometer.inference.svi.method import SVI
from pyrometer.inference.target.density import space_of

_FINAL = {"improper", "interrupted", "model_raises", "one_batch"}  # which no other method would mend
_REWEIGHED_UP_TO = 100  # latents; beyond that, importance weights are never even enough to pass a guide


@stored("auto")
@dataclass(frozen=True)
class Auto:
    """The scenario's own default; else `normal`, `full_rank` and `nuts` in turn, until one is `ok`.

    A guide passes here only on importance reweighting, since a NUTS run to check it would cost about as much as
    one to replace it. Separate modes bring in `mixture`. Discrete latents that cannot be summed out go to `gibbs`,
    or if there are no others to `exact`. A model with `pyro.param`s stays with guides, which alone learn them.
    A density that jumps goes to `metropolis`.
    """

    name: ClassVar[str] = "auto"

    def run(self, problem: Problem, context: Context) -> Outcome:
        tried: list[Outcome] = []
        ladder, refusal = self._ladder(problem, context), None
        while ladder and not (tried and tried[-1].diagnostics.ok):
            method = ladder.pop(0)
            method = problem.scenario.adapt(method) if problem.scenario else method
            try:
                with context.isolated(), explained(method):
                    tried.append(replace(method.run(problem, context), method=method))
            except Unsupported as error:
                refusal = error
                continue
            if len(tried) == 1 and tried[0].diagnostics.figures.get("modes", 1) > 1:
                # NUTS would stay in the modes where it starts, and might not show it.
                ladder = [SVI("mixture", tolerance=0.08), *ladder[-1:]]
            if method.name == "nuts" and tried[-1].diagnostics.codes & {"discontinuous", "step_collapsed"}:
                ladder = [Metropolis(jumps=True)]
            if tried[-1].diagnostics.codes & _FINAL:
                break
        if not tried:
            raise refusal or Unsupported("No method serves this model.")
        return tried[-1]

    def _ladder(self, problem: Problem, context: Context) -> list[Method]:
        default = problem.scenario.default_method() if problem.scenario else None
        if default:
            return [default]
        space = space_of(problem, context)
        if space.prototype.params and not (space.size or space.discrete):
            return [SVI("map")]
        if space.prototype.params or space.short:
            first = "gumbel" if space.enumeration_fault() or not space.size else "normal"
            return [SVI(guide, tolerance=0.08) for guide in (first, "full_rank", "flow")]
        if not space.size and space.discrete:
            return [Exact(), Gibbs()]
        if space.enumeration_fault():
            return [Gibbs()]
        guides = ("normal", "full_rank") if space.size <= _REWEIGHED_UP_TO else ()
        return [*(SVI(guide, check="reweighting") for guide in guides), NUTS(jumps=True)]
