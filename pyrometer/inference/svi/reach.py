"""Whether a posterior has tails beyond a guide's reach. Importance weights cannot show it: they see only its draws."""

from collections.abc import Sequence
from math import pi

import torch
from torch import Tensor

from pyrometer.guides.whitening import Mode
from pyrometer.inference.target.density import Target

_RADII = (3.0, 4.0, 5.0, 6.5, 9.0, 13.0, 20.0, 35.0)  # in sds
_MOST_AXES = 100  # past which importance weights are never even anyway
_MOST_VARIANCE = 0.04  # the share that may lie out there, beyond a Gaussian's


def holds_the_tails(target: Target, modes: Sequence[Mode], flat: Tensor) -> bool:
    """Along each latent, with the others at their conditional means, the density falls away as a Gaussian's does.

    Straight lines leave a ridge that curves, so one mode whose draws `flat` are far from Gaussian never passes.
    """
    standard = (flat - flat.mean(0)) / flat.std(0)
    noise = 5 / len(flat) ** 0.5
    skewed = (standard**3).mean(0).abs().max() > 0.1 + 6**0.5 * noise
    if len(modes) == 1 and (skewed or (standard**4).mean(0).max() > 3.2 + 24**0.5 * noise):
        return False
    return all(_beyond(target, mode, modes) <= _MOST_VARIANCE for mode in modes)


def _beyond(target: Target, mode: Mode, modes: Sequence[Mode]) -> float:
    """The greatest share of a latent's variance that lies on such a line, past three sds."""
    space, radii = target.space, mode.loc.new_tensor(_RADII)
    axes = torch.arange(0, target.size, 1 + (target.size - 1) // _MOST_AXES, device=radii.device)
    rows = (
        mode.factor[axes]
        if mode.whitening.dense
        else (axes[:, None] == torch.arange(target.size).to(axes)) * mode.factor
    )
    sd = rows.norm(dim=1)
    steps = torch.stack([radii, -radii])[..., None]  # (side, radius, axis)
    points = mode.loc + steps[..., None] * mode.whitening.forward(rows / sd[:, None])
    levels = target(torch.cat([mode.loc[None], points.flatten(0, 2)])).log_density
    height = (levels[1:] - levels[0]).exp().nan_to_num(0).reshape(points.shape[:-1])
    for other in modes:
        if other is not mode:
            height = height * (other.whitened(points).norm(dim=-1) > 4 + target.size**0.5)
    # A latent that is bounded on one side is the exp of its coordinate, which stretches its upper tail.
    one_sided = space.where(lambda latent: not latent.unbounded and latent.interval is None)[axes]
    distance = torch.where(one_sided, (steps * sd).clamp(max=100).expm1() / sd, steps)
    excess = (height - (-(steps**2) / 2).exp()).clamp(min=0) * distance**2 / (2 * pi) ** 0.5
    return torch.trapezoid(excess, radii, dim=1).sum(0).max().item()
