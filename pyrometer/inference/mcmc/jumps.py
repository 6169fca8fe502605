"""Moves between separate modes, so that chains which each sat in one come to weigh them all.

Each mode has a Gaussian, x = mₖ + Lₖ u. A jump keeps u and changes k, and is accepted with probability
min(1, p(x') |Lⱼ| / p(x) |Lᵢ|), if x' is nearest to the new mode (Andricioaei, Straub and Voter 2001). It cannot
reach a mode that no chain has been in.
"""

import torch
from torch import Tensor

from pyrometer.inference.engine import Packed
from pyrometer.inference.mcmc.sampler import Chains, Record
from pyrometer.inference.target.density import Target

JOINS = 2  # the second time, from draws that have already moved between modes
_DENSE_UP_TO, _JOINED_UP_TO = 30, 100  # latents


class Jumps:
    """Made from positions shaped (chain, draw, size). `modes` is how many places the chains were in."""

    def __init__(self, target: Target, positions: Tensor) -> None:
        self.target, groups = target, list[Tensor]()
        for chain in positions[:, positions.shape[1] // 2 :]:
            home = next((n for n, group in enumerate(groups) if _overlap(group, chain)), None)
            groups = (
                [*groups, chain]
                if home is None
                else [*groups[:home], torch.cat([groups[home], chain]), *groups[home + 1 :]]
            )
        self.modes = len(groups)
        self.locs, self.factors = (torch.stack(each) for each in zip(*map(_gaussian, groups), strict=True))
        self.inverses = torch.linalg.inv_ex(self.factors).inverse
        self.log_dets = self.factors.diagonal(0, -2, -1).log().sum(1)

    def _nearest(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Each chain's mode, and its whitened position there."""
        whitened = torch.einsum("kij,ckj->cki", self.inverses, position[:, None] - self.locs)
        mode = (whitened.square().sum(2) / 2 + self.log_dets).argmin(1)
        return mode, whitened[torch.arange(len(mode), device=mode.device), mode]

    def __call__(self, state: Packed) -> Packed:
        """The `Point`s after one attempt each."""
        here, whitened = self._nearest(state.position)
        there = (here + torch.randint_like(here, 1, self.modes)) % self.modes
        offered = self.target(self.locs[there] + (self.factors[there] @ whitened[..., None])[..., 0])
        odds = offered.log_density - state.log_density + self.log_dets[there] - self.log_dets[here]
        usable = (self._nearest(offered.position)[0] == there) & offered.gradient.isfinite().all(1) & (odds < torch.inf)
        # Some stay, or two equal modes would change places at every draw, and look better mixed than they are.
        moves = usable & (torch.rand_like(odds).log() < odds) & (torch.rand_like(odds) < 0.75)
        point = self.target.point
        return Packed(point, torch.where(moves, offered.head(point).flat, state.head(point).flat))


class Joinable(Chains):
    """Chains that make their `jump` before each transition, once they have been joined."""

    target: Target
    jumps: Jumps | None = None
    joins = 0  # how many more times they may be

    def jump(self, state: Packed) -> Packed:
        return self.jumps(state) if self.jumps else state

    def join(self, kept: Record) -> bool:
        """Only across a few modes. If nearly every chain has its own, there are surely others."""
        if self.joins < 1 or self.target.size > _JOINED_UP_TO:
            return False
        self.joins, jumps = self.joins - 1, Jumps(self.target, kept["position"])
        few = 1 < jumps.modes <= len(kept["position"]) * 5 / 8
        self.jumps = jumps if few else self.jumps
        return few


def _gaussian(draws: Tensor) -> tuple[Tensor, Tensor]:
    sd = draws.std(0).clamp(min=1e-300)
    if draws.shape[1] > _DENSE_UP_TO:
        return draws.mean(0), sd.diag()
    standard = (draws - draws.mean(0)) / sd
    ridge = 1e-9 * torch.eye(len(sd), dtype=sd.dtype, device=sd.device)
    return draws.mean(0), sd[:, None] * torch.linalg.cholesky_ex(standard.T @ standard / len(draws) + ridge).L


def _overlap(first: Tensor, second: Tensor) -> bool:
    gap = (first.mean(0) - second.mean(0)).abs() / torch.minimum(first.std(0), second.std(0))
    return bool(gap.max() < 1)
