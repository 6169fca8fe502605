"""Where each of a model's continuous latents lies in one flat unconstrained vector."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import ComposeTransform

from pyrometer.density.prototype import Latent, Prototype
from pyrometer.density.siblings import FEWEST_SIBLINGS
from pyrometer.density.supports import Rotated


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Tensors end to end. A run of one shape takes two operations, however long it is."""
    runs = [list(run) for _, run in groupby(parts, lambda part: part.shape)]
    flats = [(torch.stack(run) if len(run) > 1 else run[0]).flatten() for run in runs]
    return torch.cat(flats) if len(flats) > 1 else flats[0]


class Coordinates:
    """The latents of a prototype trace, end to end. None of this runs the model."""

    def __init__(self, found: Prototype) -> None:
        self.prototype, self.device, self.latents, self.discrete = found, found.device, found.latents, found.discrete
        self.spans: dict[str, slice] = {}
        self.size = 0
        for name, latent in self.latents.items():
            self.spans[name] = slice(self.size, self.size + latent.shape.numel())
            self.size += latent.shape.numel()
        self._siblings = {name: family for family in self._families() for name in family[0]}

    @property
    def has_flat(self) -> bool:
        """Whether any latent has an improper prior."""
        return any(latent.flat for latent in self.latents.values())

    @property
    def is_fixed(self) -> bool:
        """Whether every map to a support is known without running the model."""
        return all(latent.transform is not None for latent in self.latents.values())

    def flat(self, field: Callable[[Latent], Tensor]) -> Tensor:
        """A tensor in each latent's shape, end to end."""
        empty = torch.empty(0, dtype=torch.float64, device=self.device)
        return torch.cat([empty, joined([field(latent) for latent in self.latents.values()] or [empty])])

    def where(self, test: Callable[[Latent], bool]) -> Tensor:
        """Which coordinates are those of the latents that pass `test`."""
        passes = np.array([test(latent) for latent in self.latents.values()], bool)
        return torch.as_tensor(passes.repeat([s.stop - s.start for s in self.spans.values()]), device=self.device)

    def part(self, flat: Tensor, name: str) -> Tensor:
        return flat[self.spans[name]].reshape(self.latents[name].shape).to(self.latents[name].dtype)

    def parts(self, flat: Tensor) -> Callable[[str], Tensor]:
        """`part`, for one site after another. The many sites of one shape that a loop makes are cut out at once."""
        cut: dict[str, Tensor] = {}

        def part(name: str) -> Tensor:
            if name not in cut and name in self._siblings:
                names, positions = self._siblings[name]
                cut.update(zip(names, flat[positions].to(self.latents[name].dtype).unbind(), strict=True))
            return cut[name] if name in cut else self.part(flat, name)

        return part

    def _families(self) -> Iterator[tuple[list[str], Tensor]]:
        """Each large set of sites of one shape and dtype, with their coordinates."""
        groups: dict[tuple[torch.Size, torch.dtype], list[str]] = defaultdict(list)
        for name, latent in self.latents.items():
            groups[latent.shape, latent.dtype].append(name)
        for (shape, _), names in groups.items():
            if len(names) >= FEWEST_SIBLINGS:
                positions = np.add.outer([self.spans[name].start for name in names], np.arange(shape.numel()))
                yield names, torch.as_tensor(positions.reshape(len(names), *shape), device=self.device)

    def mapped(self, flats: Tensor) -> dict[str, Tensor]:
        """The continuous sites at many vectors, if `is_fixed`."""
        return {
            name: latent.transform(flats[..., self.spans[name]].reshape(*flats.shape[:-1], *latent.shape).contiguous())
            for name, latent in self.latents.items()
            if latent.transform is not None
        }

    def structure(self, name: str) -> tuple[int, tuple[Any, ...]]:
        """A site's number of event dimensions, and its vectorised plates."""
        if name in self.latents:
            return self.latents[name].event_dim, self.latents[name].frames
        site = self.discrete.get(name) or self.prototype.observed[name]
        return site["fn"].event_dim, tuple(frame for frame in site["cond_indep_stack"] if frame.vectorized)

    def anywhere(self) -> Tensor:
        centre = self.flat(lambda latent: latent.centre)
        return centre + self.flat(lambda latent: latent.spread) * torch.rand_like(centre)

    def from_priors(self, otherwise: Tensor) -> Tensor:
        """The rows of `otherwise`, with a draw from its prior for each site whose prior holds no latent."""
        flat = otherwise.clone()
        for name, latent in self.latents.items():
            if latent.prior is not None and latent.transform is not None:
                # A user's own distribution may have only a density, and a draw that is singular is passed over.
                with suppress(NotImplementedError, torch.linalg.LinAlgError), warnings.catch_warnings(action="ignore"):
                    drawn = latent.transform.inv(latent.prior.sample(flat.shape[:1])).reshape(len(flat), -1).double()
                    usable = drawn.abs() < (torch.inf if latent.unbounded else 50)
                    flat[:, self.spans[name]] = torch.where(usable, drawn, flat[:, self.spans[name]])
        return flat

    def rotate(self, name: str, turn: Tensor) -> None:
        """Move the place at which an interval's two ends meet, for a latent that lies on a circle."""
        latent = self.latents[name]
        assert latent.transform
        turned = ComposeTransform([latent.transform, Rotated(latent.interval, turn)])
        self.latents[name] = replace(latent, transform=turned)
