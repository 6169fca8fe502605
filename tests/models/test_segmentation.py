import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import pyrometer as pmr
from pyrometer.cli import main
from pyrometer.data.images import read_pictures
from pyrometer.models.networks import run_network
from pyrometer.models.segmentation.maps import chances
from pyrometer.models.segmentation.model import UNet
from pyrometer.models.segmentation.pixels import standardised
from pyrometer.models.segmentation.simulate import cells

TRAIN, TEST = cells(0, 10), cells(1, 4)


def saved(pictures, folder):
    """Grey and RGBA images in turn, with masks as 16-bit instance labels whose low byte is 0."""
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for number, (name, pixels, mask) in enumerate(pictures):
        Image.fromarray(pixels[..., 0]).convert("RGBA" if number % 2 else "L").save(folder / "images" / name)
        Image.fromarray(mask.astype(np.uint16) * 512).save(folder / "masks" / name)
    return folder


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    problem = pmr.scenario("segmentation", saved(TRAIN, tmp_path_factory.mktemp("train")), members=1)
    return pmr.fit(problem, pmr.SVI(steps=120, batch_size=4))


def test_it_beats_a_threshold_and_knows_where_it_is_wrong(fit):
    scores = fit.evaluate(TEST)
    assert scores.iou > fit.scenario.baseline(TRAIN, TEST).scores.iou + 0.01
    assert scores.doubt_auroc > 0.9
    assert "could not be checked" in fit.diagnostics.problems[0]
    for picture, maps in zip(TEST, pmr.segment(fit, TEST).values(), strict=True):
        assert maps.probability.shape == picture.mask.shape
        assert (maps.epistemic <= maps.doubt + 1e-6).all() and maps.doubt.max() <= 1


def test_polarity_and_depth_do_not_matter():
    picture = TEST[1]
    other = picture._replace(pixels=(255 - picture.pixels).astype(np.uint16) * 200)
    torch.testing.assert_close(standardised(other, False), standardised(picture, False), atol=0.05, rtol=0)


def test_pieces_of_a_large_image_join_without_seams(monkeypatch):
    monkeypatch.setattr("pyrometer.models.segmentation.maps._PIECE", 48)
    network, image = UNet(1), torch.randn(1, 100, 120)
    weights = {name: each.detach()[None] for name, each in network.named_parameters()}
    whole = run_network(network, weights, image[None])[:, 0].sigmoid()
    torch.testing.assert_close(chances(network, weights, image), whole)


def test_saved_fit_predicts_and_exports_the_same(fit, tmp_path):
    folder = saved(TEST[:2], tmp_path)
    fit.save(tmp_path / "fit")
    pd.testing.assert_frame_equal(pmr.load(tmp_path / "fit").predict(folder / "images"), fit.predict(TEST[:2]))
    assert main(["export", str(tmp_path / "fit"), str(folder), "--out", str(tmp_path / "maps")]) == 0
    with Image.open(tmp_path / "maps/cells_00_probability.png") as written:
        wanted = pmr.segment(fit, TEST[:1])["cells_00.png"].probability
        np.testing.assert_allclose(np.asarray(written) / 65535, wanted, atol=1e-4)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "I", "F"])
def test_masks_in_any_mode(mode, tmp_path):
    folder, (name, _, mask) = saved(TEST[:1], tmp_path), TEST[0]
    (folder / "masks" / name).unlink()
    Image.fromarray(mask.astype(np.uint8) * 255).convert(mode).save(folder / "masks/cells_00_mask.TIF")
    np.testing.assert_array_equal(read_pictures(folder)[0].mask, mask)


def test_bad_files(tmp_path):
    folder = saved(TEST, tmp_path)
    mask = folder / "masks" / TEST[1].name
    for spoil, message in [
        (lambda: Image.new("L", (10, 12)).save(mask), "mask of cells_01.png is 10 × 12 pixels"),
        (lambda: mask.write_bytes(mask.read_bytes()[:45]), "Cannot read .*cells_01.png"),
        (mask.unlink, "cells_01.png has no mask"),
    ]:
        spoil()
        with pytest.raises(pmr.InputError, match=message):
            pmr.scenario("segmentation", folder)


def test_no_image_is_its_own_mask_and_no_map_overwrites_another(fit, tmp_path):
    images = saved(TEST[:2], tmp_path) / "images"
    with pytest.raises(pmr.InputError, match="its own mask"):
        pmr.scenario("segmentation", images, masks=images)
    with pytest.raises(pmr.InputError, match="written to one file"):
        fit.export(tmp_path, {"a/1.png": TEST[0].pixels, "b/1.png": TEST[1].pixels})
