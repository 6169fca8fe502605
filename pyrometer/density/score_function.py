"""Score-function gradients, for sites that cannot be reparameterised."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pyro.infer.util import MultiFrameTensor
from torch import Tensor

from pyrometer.density.joint import log_prob, sample_sites


class Particle(NamedTuple):
    """One draw's ELBO, the terms that it sums, and the log density of each site that needs a score.

    Terms and scores each come with the plates that they lie in.
    """

    elbo: Tensor
    terms: list[tuple[Any, Tensor]]
    scores: list[tuple[Any, Tensor]]


def terms_of(trace: Any, sign: int = 1) -> list[tuple[Any, Tensor]]:
    return [(site["cond_indep_stack"], sign * log_prob(site).detach()) for site in sample_sites(trace)]


def scored(particle: Callable[[], Particle]) -> Tensor:
    """The ELBO, with the gradient E[(cost - baseline) ∇ log q] for the scored sites (Ranganath et al. 2014).

    A row's cost leaves out the other rows of its plate, and the baseline is the cost of a second draw.
    """
    first = particle()
    if not first.scores:
        return first.elbo
    second = particle()
    advantage = MultiFrameTensor(*first.terms, *((plates, -term) for plates, term in second.terms))
    surrogate = sum(
        (advantage.sum_to(plates) * (one - other)).sum()
        for (plates, one), (_, other) in zip(first.scores, second.scores, strict=True)
    )
    assert isinstance(surrogate, Tensor)
    return (first.elbo + second.elbo + surrogate - surrogate.detach()) / 2
