"""A guide for discrete latents, trained through the Gumbel-softmax relaxation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyrometer.density.joint import Joint
from pyrometer.density.plates import rows
from pyrometer.density.score_function import Particle, scored, terms_of
from pyrometer.density.space import Space
from pyrometer.density.substitute import Substitute
from pyrometer.density.supports import unwrapped
from pyrometer.errors import InputError, Unsupported, unknown
from pyrometer.guides.base import Step
from pyrometer.guides.normal import Normal
from pyrometer.guides.whitening import Mode

Estimator = Literal["relaxed", "score", "enumerate"]
_PACE = 3.0  # logits have further to go than whitened parameters


def relaxed_log_weights(logits: Tensor, temperature: Tensor | float) -> Tensor:
    """The log of a Gumbel-softmax draw. The draw itself underflows at low temperatures; its log does not."""
    gumbel = -(-torch.rand_like(logits).clamp(min=torch.finfo(logits.dtype).tiny).log()).log()
    return ((logits + gumbel) / temperature).log_softmax(-1)


class Choices:
    """One discrete site of a model: its possible values, and how weights on them become a value."""

    def __init__(self, space: Space, name: str, guide: str) -> None:
        self.site, self.base = space.discrete[name], unwrapped(space.discrete[name]["fn"])
        if not isinstance(self.base, dist.Bernoulli | dist.Categorical | dist.OneHotCategorical):
            raise Unsupported(
                f"{guide} serves Bernoulli and Categorical sites, and {name!r} is a {type(self.base).__name__}. "
                "Use nuts or gibbs."
            )
        self.shape = (*self.base.batch_shape, len(self.base.enumerate_support(expand=False)))
        self.event_dim, self.frames = space.structure(name)
        self.inner = self.event_dim - self.base.event_dim  # dimensions that to_event() took from the batch

    def value(self, weights: Tensor) -> Tensor:
        if isinstance(self.base, dist.Categorical):
            return weights.argmax(-1)
        return (weights[..., 1] if isinstance(self.base, dist.Bernoulli) else weights).to(self.site["value"].dtype)

    def batch_of(self, logits: Tensor, batches: Mapping[str, Tensor]) -> tuple[Tensor, float]:
        """The logits of the rows in the batch, and how many rows each stands for."""
        scale = 1.0
        for frame in self.frames:
            if frame.name in batches:
                logits = logits.index_select(frame.dim - self.inner - 1, batches[frame.name])
                scale *= frame.size / len(batches[frame.name])
        return logits, scale


def hard(logits: Tensor) -> Tensor:
    best = relaxed_log_weights(logits.detach(), 1.0).argmax(-1, keepdim=True)
    return (best == torch.arange(logits.shape[-1], device=logits.device)).to(logits.dtype)


class Gumbel(Normal):
    """Independent categorical distributions for discrete sites, and `Normal` for the rest. Draws are hard.

    `estimator` is how gradients reach the discrete sites:

    - "relaxed" (Jang, Gu and Poole 2017; Maddison, Mnih and Teh 2017). Each class's enumerated log density is
      weighted by a relaxed one-hot, so `means[z]` works as written. Where sites cannot be enumerated, Bernoulli and
      one-hot sites get the relaxed value itself. The temperature falls geometrically over `annealing` steps.
    - "score": hard draws, with a baseline. Unbiased and noisy, and it serves any model.
    - "enumerate": the exact expectation.

    Discrete and continuous sites are independent under it, so it is too narrow where classes overlap. Under
    Pyro's own SVI, train it with `guide.loss`: hard draws carry no gradient to the discrete sites.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        estimator: Estimator = "relaxed",
        temperature: float | tuple[float, float] = (1.0, 0.1),
        annealing: int = 400,
    ) -> None:
        super().__init__(model)
        if estimator not in get_args(Estimator):
            raise unknown("estimator", estimator, get_args(Estimator))
        self.hot, self.cold = (temperature, temperature) if isinstance(temperature, int | float) else temperature
        if min(self.hot, self.cold) <= 0:
            raise InputError(f"temperature must be above 0, not {temperature!r}.")
        self.estimator, self.annealing = estimator, annealing if estimator == "relaxed" else 0

    def require(self, space: Space) -> None:
        if not space.discrete:
            raise Unsupported("gumbel is for models with discrete latents, and this has none. Use normal or nuts.")
        self.choices = {name: Choices(space, name, "gumbel") for name in space.discrete}
        self.tabled = space.enumeration_fault(summed=False) is None
        indexed = any(isinstance(each.base, dist.Categorical) for each in self.choices.values())
        if self.estimator == "enumerate" or (self.estimator == "relaxed" and indexed):
            space.require_enumerable(instead='gumbel with estimator="score", or gibbs', summed=False)

    def build(self, modes: Sequence[Mode]) -> None:
        super().build(modes)
        logits = {name: torch.zeros(each.shape, dtype=torch.float64) for name, each in self.choices.items()}
        if self.tabled:  # one round of coordinate ascent: from even odds, the first steps would merge the classes
            even = {name: each.softmax(-1).requires_grad_() for name, each in logits.items()}
            with rows():
                density = Joint(self.space.trace(Substitute(self.space, self.mode.loc))).weighted(even)
            logits = dict(zip(even, torch.autograd.grad(density, list(even.values())), strict=True))
        self.slow_logits = nn.ParameterList(each.log_softmax(-1).clamp(min=-20) / _PACE for each in logits.values())

    def log_probabilities(self) -> dict[str, Tensor]:
        """Each discrete site's log probabilities, with the classes last."""
        return {name: (_PACE * slow).log_softmax(-1) for name, slow in zip(self.choices, self.slow_logits, strict=True)}

    def propose(self, batches: Mapping[str, Tensor]) -> tuple[Substitute, Tensor]:
        (flat, log_q), given = self.draw(), {}
        for name, logits in self.log_probabilities().items():
            logits, scale = self.choices[name].batch_of(logits, batches)
            chosen = hard(logits)
            given[name], log_q = self.choices[name].value(chosen), log_q + scale * (chosen * logits).sum()
        return Substitute(self.space, flat, given=given), log_q

    def objective(self, step: Step) -> Tensor:
        flat, log_q = self.draw()
        tables = {
            name: self.choices[name].batch_of(each, step.batches) for name, each in self.log_probabilities().items()
        }
        if self.estimator == "score":
            return scored(lambda: self._particle(flat, tables, step)) - log_q
        temperature = self.hot * (self.cold / self.hot) ** (step.age / max(self.annealing, 1)).clamp(max=1)
        weights = {
            name: (relaxed_log_weights(logits, temperature) if self.estimator == "relaxed" else logits).exp()
            for name, (logits, _) in tables.items()
        }
        # The same weights average log q, so at the optimum the relaxation brings neither bias nor noise.
        log_q = log_q + sum(scale * (weights[n] * logits.detach()).sum() for n, (logits, scale) in tables.items())
        if not self.tabled:
            given = {name: self.choices[name].value(each) for name, each in weights.items()}
            return self._relaxed_density(Substitute(self.space, flat, given=given), step) - log_q
        substitute = Substitute(self.space, flat)
        with rows(step.batches):
            return Joint(self.space.trace(substitute)).weighted(weights) + substitute.log_jacobian - log_q

    def _relaxed_density(self, substitute: Substitute, step: Step) -> Tensor:
        with rows(step.batches):
            trace = self.space.trace(substitute)
        for name in self.choices:
            site = trace.nodes[name]
            if isinstance(site["fn"], dist.OneHotCategorical):  # its own density would round the value
                site["fn"] = dist.Multinomial(1, logits=site["fn"].logits, validate_args=False)
        return Joint(trace).summed() + substitute.log_jacobian

    def _particle(self, flat: Tensor, tables: Mapping[str, tuple[Tensor, float]], step: Step) -> Particle:
        given, scores, terms = {}, [], []
        for name, (logits, scale) in tables.items():
            each, chosen = self.choices[name], hard(logits)
            score = (chosen * logits).sum(list(range(-1 - each.inner, 0)))
            plates = tuple(frame._replace(size=score.shape[frame.dim]) for frame in each.frames)
            given[name] = each.value(chosen)
            scores.append((plates, score))
            terms.append((plates, -scale * score.detach()))
        substitute = Substitute(self.space, flat, given=given)
        with rows(step.batches):
            trace = self.space.trace(substitute)
        elbo = Joint(trace).summed() + substitute.log_jacobian + sum(term.sum() for _, term in terms)
        return Particle(elbo, terms + terms_of(trace), scores)
