"""Folders of images and their masks."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from pyrometer.data.inputs import note_input
from pyrometer.errors import InputError

MOST_PIXELS, MOST_PIXELS_IN_ALL = 50_000_000, 300_000_000
_SUFFIXES = (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".bmp", ".gif", ".webp")
_MASK_FOLDERS = ("masks", "labels")
_MASK_ENDINGS = ("", "_mask", "_masks", "_label", "_labels")


class Picture(NamedTuple):
    """`pixels` is (height, width, 1 or 3), and `mask` is true on the foreground."""

    name: str
    pixels: np.ndarray
    mask: np.ndarray | None = None


def read_pictures(source: Any, masks: str | None = None) -> list[Picture]:
    """One image file; a folder of images; one with `images` and `masks` (or `labels`) inside; or arrays.

    Arrays come as a list, or a dict by name, of images or of (image, mask) pairs. `masks` is a folder to
    take masks from in place of the source's own.
    """
    if isinstance(source, str | os.PathLike):
        return _read_files(Path(source).expanduser(), masks)
    if isinstance(source, np.ndarray):
        source = [source]
    if not isinstance(source, Mapping | Sequence) or not len(source):
        raise InputError("Give a folder of images, or a list of arrays or of (image, mask) pairs.")
    items = source.items() if isinstance(source, Mapping) else enumerate(source)
    return [
        item if isinstance(item, Picture) else _picture(str(name), *item if isinstance(item, tuple) else [item])
        for name, item in items
    ]


def _read_files(path: Path, masks: str | None) -> list[Picture]:
    root = path.parent if path.name.lower() == "images" and not (path / "images").is_dir() else path
    inside = {each.name.lower(): each for each in root.iterdir() if each.is_dir()} if root.is_dir() else {}
    files = _listed(inside.get("images", path)) if path.is_dir() else {path.stem: path}
    folder = Path(masks).expanduser() if masks else next((inside[n] for n in _MASK_FOLDERS if n in inside), None)
    found = {stem.lower(): file for stem, file in _listed(folder).items()} if folder else {}
    if any(file.resolve() == found[stem.lower()].resolve() for stem, file in files.items() if stem.lower() in found):
        raise InputError(f"{folder} holds the images, so each would be its own mask. Give the masks their own folder.")
    pictures, pixels = [], 0
    for stem, file in files.items():
        mask = next(filter(None, (found.get(stem.lower() + ending) for ending in _MASK_ENDINGS)), None)
        pictures.append(_picture(file.name, _read(file), None if mask is None else _read(mask, is_mask=True)))
        pixels += pictures[-1].pixels[..., 0].size
        if pixels > MOST_PIXELS_IN_ALL:
            raise InputError(f"{path} holds more than {MOST_PIXELS_IN_ALL:,} pixels. Use a part of it.")
    return pictures


def _listed(folder: Path) -> dict[str, Path]:
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    files: dict[str, Path] = {}
    for file in sorted(folder.iterdir()):
        shown = file.suffix.lower() in _SUFFIXES and not file.name.startswith(".")
        if shown and files.setdefault(file.stem, file) != file:
            raise InputError(f"{folder} has both {files[file.stem].name} and {file.name}. Keep one.")
    if not files:
        raise InputError(f"{folder} holds no image ({', '.join(_SUFFIXES)}), and no folder called images.")
    return files


def _read(path: Path, is_mask: bool = False) -> np.ndarray:
    note_input(path)
    try:
        with Image.open(path) as file:
            if file.width * file.height > MOST_PIXELS:
                raise InputError(f"it has more than {MOST_PIXELS:,} pixels. Cut it into tiles")
            if getattr(file, "n_frames", 1) > 1:
                raise InputError("it is a stack of images. Save each as its own file")
            if is_mask and file.format == "JPEG":
                raise InputError("JPEG blurs a mask's labels. Save it as PNG or TIFF")
            image = ImageOps.exif_transpose(file)
            plain = image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")
            return np.asarray(image if plain or (is_mask and image.mode == "P") else image.convert("RGBA"))
    except UnidentifiedImageError as error:
        raise InputError(f"Cannot read {path}: it is not an image, or is damaged.") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _picture(name: str, image: Any, mask: Any = None) -> Picture:
    pixels = _channels(image, f"Image {name}")[0]
    if mask is None:
        return Picture(name, pixels)
    labels, opaque = _channels(mask, f"The mask of {name}")
    if labels.shape[:2] != pixels.shape[:2]:
        raise InputError(
            f"The mask of {name} is {labels.shape[1]} × {labels.shape[0]} pixels, but the image is "
            f"{pixels.shape[1]} × {pixels.shape[0]}. Export the mask at its image's size."
        )
    painted = (labels != 0).any(-1)
    return Picture(name, pixels, painted if opaque.all() else opaque & (painted | ~painted[opaque].any()))


def _channels(array: Any, what: str) -> tuple[np.ndarray, np.ndarray]:
    """The grey or colour channels, and where the image is not transparent."""
    values = np.asarray(array)
    if values.ndim not in (2, 3) or values.dtype.kind not in "biuf" or np.atleast_3d(values).shape[2] > 4:
        raise InputError(f"{what} has shape {values.shape}. Give numbers as (height, width[, channel]).")
    if not values.size or not np.isfinite(values).all():
        raise InputError(f"{what} is empty, or has pixels that are NaN or infinite. Fill them in.")
    values = np.atleast_3d(values)
    if values.shape[2] in (1, 3):
        return values, np.ones(values.shape[:2], bool)
    return values[..., :-1], values[..., -1] > 0
