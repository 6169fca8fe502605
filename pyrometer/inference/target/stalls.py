"""Telling early, and naming the cause, when more of a Hamiltonian run would be of no use."""

import torch
from torch import Tensor

from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.inference.engine import Packed
from pyrometer.inference.target.density import Target

_MOST_RAYS = 64  # latents followed outwards one by one; the rest go together
_RIDGE = 1e7  # a latent's sd over its sd with the others held; beyond it, rounding hides whether the ridge ends
_JUMP = 0.05  # nats
_HALVINGS = 40  # to a trillionth of the gap, over which any smooth density is linear


def review_propriety(target: Target, positions: Tensor, gradients: Tensor) -> Diagnostics:
    """Whether the posterior falls away along the latents that have flat priors. Both are shaped (draw, size)."""
    space = target.space
    flat = space.where(lambda latent: latent.flat)
    unbounded = space.where(lambda latent: latent.unbounded)
    start, sd = positions[-1], positions.std(0)
    loose = flat & (sd * gradients.abs().median(0).values > _RIDGE)
    far = torch.where(unbounded, 1e6 * (sd + start.abs()), 50)
    axes = (torch.arange(space.size, device=space.device) == flat.nonzero()[:_MOST_RAYS]) * far
    rays = torch.cat([axes, -axes, 1e6 * (start * flat * unbounded)[None]])
    here, there, further = (target.probed(start + times * rays).log_density for times in range(3))
    level = (there > here - 2) & (further > there - 2) & (further < torch.inf) & rays.any(1)
    loose |= rays[level].any(0)
    names = [name for name, span in space.spans.items() if loose[span].any()]
    return check(
        not names,
        "improper",
        f"The posterior is improper: the data do not bound {', '.join(names[:5])}, and neither do the flat priors. "
        "Give proper priors, or remove a term that another one repeats.",
    )


def review_continuity(target: Target, positions: Tensor) -> Diagnostics:
    """Whether the density jumps between draws: what its gradient cannot explain stays as the gap is halved."""
    pairs = torch.linspace(0, len(positions) - 1, 32, device=positions.device).long()
    low, high = (target.probed(positions[rows]) for rows in (pairs, pairs.roll(11)))
    for _ in range(_HALVINGS):
        middle = target.probed((low.position + high.position) / 2)
        lower = _unexplained(low, middle) > _unexplained(middle, high)
        low, high = (Packed(low.layout, torch.where(lower, a.flat, b.flat)) for a, b in ((low, middle), (middle, high)))
    jumps, names = _unexplained(low, high), []
    worst = int(jumps.argmax())
    for name, span in target.space.spans.items() if jumps[worst] > _JUMP else ():
        moved = low.position.clone()
        moved[:, span] = high.position[:, span]
        names += [name] if (_unexplained(low, target.probed(moved)) > _JUMP).any() else []
    return check(
        not jumps[worst] > _JUMP,
        "discontinuous",
        f"The density jumps, by {jumps[worst]:.2g} nats, along {', '.join(names[:5]) or 'the latents'}, which a "
        "gradient cannot follow. Use metropolis; or make the threshold a Categorical site, or smooth it by a sigmoid.",
    )


def _unexplained(start: Packed, end: Packed) -> Tensor:
    expected = ((end.position - start.position) * (start.gradient + end.gradient)).sum(1) / 2
    return (end.log_density - start.log_density - expected).abs().nan_to_num(0, 0)
