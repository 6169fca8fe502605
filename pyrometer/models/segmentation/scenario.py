"""The `segmentation` scenario."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrometer.data.files import make_folder
from pyrometer.data.images import Picture, read_pictures
from pyrometer.data.records import stored
from pyrometer.data.splits import split_at_random
from pyrometer.diagnostics import scores
from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.errors import InputError
from pyrometer.inference.method import Method
from pyrometer.inference.posterior import Posterior, Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.scenario import Baseline, Scenario
from pyrometer.inference.svi.method import SVI
from pyrometer.models.ensemble import Fold, ensembles, held_out
from pyrometer.models.gaussian import COLUMNS
from pyrometer.models.networks import Weights, architecture, weight_draws
from pyrometer.models.segmentation import model, pixels, simulate
from pyrometer.models.segmentation.maps import Maps, chances, foreground, iou
from pyrometer.models.summaries import once

Pictures = list[Picture]
TRAINING = SVI(rate=0.004, batch_size=12, init_scale=0.005, particles=1)
_STEPS_AN_IMAGE, _STEPS = 25, (200, 1500)
_DRAWS = 12  # that a prediction averages over
_SCORED_TILES = 96


@stored("segmentation")
@dataclass(frozen=True)
class Segmentation(Scenario):
    """Each pixel's chance of being foreground, with maps of its uncertainty, by a small Bayesian U-Net.

    The data is a folder that holds `images` and `masks` (or `labels`), whose files match by name.
    masks: the masks' folder, if it is elsewhere. Any label but 0 is foreground.
    members: how many guides are mixed, each stopped on its own fifth of the images.
    """

    name: ClassVar[str] = "segmentation"
    compared: ClassVar[tuple[str, ...]] = ("map", "normal")
    unlisted: ClassVar[str] = "cannot sample a network's thousands of weights. Use normal, low_rank or map."
    masks: str | None = None
    members: int = 3
    priors: Mapping[str, Any] | None = None
    colour: bool = field(default=False, repr=False)
    images: int = field(default=0, repr=False)

    def read(self, source: Any) -> Pictures:
        """A trained scenario looks in `masks` no more: new images may share their names with the old."""
        return read_pictures(source, None if self.images else self.masks)

    def simulate(self, seed: int) -> Problem:
        return self.encode(simulate.cells(seed))

    def encode(self, data: Pictures) -> Problem:
        masks = _masks(data)
        if len(data) < 2:
            raise InputError("Training takes at least 2 images, so that one can be held out. Cut it in two.")
        if all(mask.all() for mask in masks) or not any(mask.any() for mask in masks):
            raise InputError("The masks are all foreground or all background. Label the background 0.")
        return replace(self, colour=any(map(pixels.is_colour, data)), images=len(data))._problem(data)

    def _problem(self, data: Pictures, batch: int | None = None) -> Problem:
        return Problem.of(self, data, model.u_net, self._network, *pixels.tiles(data, self.colour), batch)

    def network(self) -> model.UNet:
        return model.UNet(3 if self.colour else 1)

    @property
    def _network(self) -> model.UNet:
        return architecture(model.UNet, 3 if self.colour else 1)

    def fold(self, data: Pictures, number: int, seed: int, batch: int) -> Fold:
        train, held = _parted(data, held_out(len(data), number, seed))
        tiles, masks, inside = pixels.tiles(held, self.colour)
        some = torch.linspace(0, len(tiles) - 1, _SCORED_TILES).long().unique()
        score = partial(_log_density, self._network, tiles[some], masks[some], inside[some])
        return Fold(self._problem(train, batch), held, score)

    def split(self, data: Pictures, share: float, seed: int) -> tuple[Pictures, Pictures]:
        rows = split_at_random(pd.DataFrame(index=range(len(data))), share, seed)[1].index
        return _parted(data, np.isin(np.arange(len(data)), rows))

    def maps(self, posterior: Posterior, data: Pictures, most: int | None = None) -> dict[str, Maps]:
        """The maps of the first `most` images, by name."""
        return {picture.name: self._maps(posterior, picture) for picture in data[:most]}

    def predict(self, posterior: Posterior, data: Pictures, level: float) -> pd.DataFrame:
        """A row an image, for its share of foreground. Pixels are independent given the weights."""
        rows = []
        for picture in data:
            each = self._chances(posterior, picture).flatten(1).numpy()
            shares, noise = each.mean(1, dtype=float), (each * (1 - each)).mean(dtype=float) / each.shape[1]
            bounds = np.quantile(shares, [(1 - level) / 2, (1 + level) / 2], method="weibull")
            rows.append([shares.mean(), np.sqrt(shares.var() + noise), shares.std(), *bounds])
        table = pd.DataFrame(rows, [picture.name for picture in data], COLUMNS)
        return table.assign(image=table.index)[["image", *COLUMNS]]

    def score(self, posterior: Posterior, data: Pictures) -> pd.Series:
        overlaps, sampled = [], []
        for picture, mask in zip(data, _masks(data), strict=True):
            found = self._maps(posterior, picture)
            overlaps.append(iou(found.probability > 0.5, mask))
            layers = np.stack([mask, found.probability, found.epistemic]).reshape(3, -1)
            sampled.append(layers[:, :: 1 + len(data) * mask.size // 4_000_000])
        truth, probability, epistemic = np.concatenate(sampled, 1, dtype=float)
        return pd.Series(
            {
                "iou": np.mean(overlaps),
                "log_loss": scores.log_loss(truth, probability),
                "calibration_error": scores.calibration_error(truth, probability),
                "doubt_auroc": scores.auc((probability > 0.5) != truth, epistemic),
            }
        )

    def pit(self, posterior: Posterior, data: Pictures) -> np.ndarray:
        some = data[:: 1 + len(data) // 6]
        probability = [self._chances(posterior, picture).mean(0).numpy().ravel()[::37] for picture in some]
        truth = [mask.ravel()[::37] for mask in _masks(some)]
        return scores.pit_yes_no(np.concatenate(truth), np.concatenate(probability))

    def baseline(self, train: Pictures, test: Pictures) -> Baseline:
        overlaps = [iou(pixels.otsu(picture), mask) for picture, mask in zip(test, _masks(test), strict=True)]
        return Baseline("otsu", pd.Series({"iou": np.mean(overlaps)}))

    def export(self, posterior: Posterior, data: Pictures | None, folder: Path) -> list[Path]:
        if data is None:
            raise InputError("A fit keeps no images. Give those to segment as well.")
        stems: dict[str, Picture] = {}
        for each in data:
            if (other := stems.setdefault(Path(each.name).stem, each)) is not each:
                raise InputError(f"The maps of {other.name} and {each.name} would be written to one file. Rename one.")
        made = make_folder(folder)
        return [path for stem, each in stems.items() for path in self._maps(posterior, each).write(made, stem)]

    def identified(self, draws: Sites) -> Sites:
        """Channels permute, and only the last bias keeps its meaning."""
        return {"head.bias": draws["head.bias"]}

    def review(self, posterior: Posterior) -> Diagnostics:
        return Diagnostics(notes=(f"The likelihood is tempered: a pixel counts for {model.PIXEL_WEIGHT:g}.",))

    @property
    def methods(self) -> Mapping[str, Method]:
        return ensembles(replace(TRAINING, steps=int(np.clip(_STEPS_AN_IMAGE * self.images, *_STEPS))), self.members)

    def _chances(self, posterior: Posterior, picture: Picture) -> Tensor:
        weights = once(posterior, "weights", lambda: weight_draws(posterior, _DRAWS))
        return chances(self._network, weights, pixels.standardised(picture, self.colour))

    def _maps(self, posterior: Posterior, picture: Picture) -> Maps:
        return Maps.of(picture, self._chances(posterior, picture))


def _masks(data: Pictures) -> list[np.ndarray]:
    if bare := [picture.name for picture in data if picture.mask is None]:
        raise InputError(
            f"{bare[0]} has no mask ({len(bare)} of {len(data)} images have none). Put them in a folder "
            "called images, and beside it one called masks, with files of the same names."
        )
    return [picture.mask for picture in data if picture.mask is not None]


def _parted(data: Pictures, held: np.ndarray) -> tuple[Pictures, Pictures]:
    return list(compress(data, ~held)), list(compress(data, held))


def _log_density(network: model.UNet, tiles: Tensor, masks: Tensor, inside: Tensor, weights: Weights) -> float:
    probability = foreground(network, weights, tiles).double().mean(0)
    return -scores.log_loss(masks[inside].numpy(), probability[inside].numpy())
