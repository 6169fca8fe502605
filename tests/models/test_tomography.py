import mrcfile
import numpy as np
import pandas as pd
import pytest
import torch

import pyrometer as pmr
from pyrometer.cli import main
from pyrometer.data.tilts import read_mrc, write_mrc
from pyrometer.models.tomography.cosines import from_waves, to_waves
from pyrometer.models.tomography.linear import GaussianPosterior
from pyrometer.models.tomography.projector import back_project, centred, project, projector
from pyrometer.models.tomography.scenario import region_means
from pyrometer.models.tomography.simulate import tilt_series, vesicle, wedge

SERIES = tilt_series(vesicle(0, 8), wedge()[::2], snr=1)


@pytest.fixture(scope="module")
def problem():
    return pmr.scenario("tomography", SERIES)


@pytest.fixture(scope="module")
def exact(problem):
    """The first region's weights, the mean volume and that region's sd, from the dense precision matrix."""
    prior, rays, images, noise = problem.args
    basis = from_waves(torch.eye(512, dtype=torch.float64).reshape(512, 8, 8, 8))
    seen = torch.stack([project(rays, wave).flatten() for wave in basis]) / noise
    covariance = torch.linalg.inv(seen @ seen.T + prior.sd.flatten().pow(-2).diag())
    mean = torch.tensordot(covariance @ seen @ centred(images).flatten() / noise, basis, 1)
    region = basis[:, :4, :4, :4].mean((1, 2, 3))
    return torch.tensordot(region, basis, 1), mean.numpy(), float(region @ covariance @ region) ** 0.5


def test_projector_agrees_with_turning_the_volume():
    volume, angles = vesicle(1, 20)[2:-2, 4:], wedge()[::5]
    rays, turned = projector(angles, 16, 20), centred(torch.tensor(tilt_series(volume, angles, 1e12).images))
    seen = project(rays, torch.tensor(volume))
    assert (seen - turned).norm() < 0.05 * turned.norm()
    assert (seen * turned).sum() == pytest.approx((back_project(rays, turned).numpy() * volume).sum())


def test_a_few_exact_draws_are_not_ok(problem):
    assert pmr.fit(problem, pmr.Exact(draws=30)).diagnostics.codes == {"ess"}


def test_map_and_linear_solves_are_exact(problem, exact):
    (weights, mean, sd), (prior, rays, _, noise) = exact, problem.args
    waves = to_waves(weights)
    variance = float((waves * GaussianPosterior(prior.sd, rays, noise).solve(waves, 1e-6)).sum())
    assert variance**0.5 == pytest.approx(sd, rel=1e-4)
    np.testing.assert_allclose(pmr.volumes(pmr.fit(problem, "map"))["mean"], mean, atol=sd / 4)


@pytest.mark.parametrize("method", [pmr.SGLD(draws=400, thin=8), pmr.Exact(draws=400)], ids=["sgld", "exact"])
def test_a_regions_mean_and_sd_are_exact(problem, exact, method):
    fit = pmr.fit(problem, method)
    drawn = region_means(fit.draws["volume"])[..., 0, 0, 0]
    assert fit.diagnostics.ok
    assert drawn.std() == pytest.approx(exact[2], rel=0.15)
    assert drawn.mean() == pytest.approx(exact[1][:4, :4, :4].mean(), abs=0.2 * exact[2])


def test_mean_field_is_too_narrow(problem, exact):
    fit = pmr.fit(problem, pmr.SVI(check=False))
    assert region_means(fit.draws["volume"])[..., 0, 0, 0].std() < 0.8 * exact[2]
    assert np.corrcoef(pmr.volumes(fit)["mean"].ravel(), exact[1].ravel())[0, 1] > 0.99


def test_too_long_a_step_is_caught(problem):
    fit = pmr.fit(problem, pmr.SGLD(step=3, draws=20, thin=1, warmup=0))
    assert any("step is too large" in each for each in fit.diagnostics.problems)


def test_edges_suit_a_block_better():
    block = np.pad(np.ones((6, 6, 6)), 3)
    series = tilt_series(block, wedge(), snr=2)
    smooth, edges = (
        pmr.fit(pmr.scenario("tomography", series, prior=prior), "map").evaluate(series).correlation
        for prior in ("smooth", "edges")
    )
    assert edges > smooth > 0.8


def test_own_energy_is_used_and_not_needed_after_saving(problem, exact, tmp_path):
    own = pmr.scenario("tomography", SERIES, energy=lambda volume: problem.args[0](volume), prior="edges")
    fit = pmr.fit(own, "map")
    np.testing.assert_allclose(pmr.volumes(fit)["mean"], exact[1], atol=exact[2] / 4)
    fit.save(tmp_path / "fit")
    pd.testing.assert_frame_equal(pmr.load(tmp_path / "fit").predict(SERIES), fit.predict(SERIES))


def test_files_from_the_command_line(exact, tmp_path):
    write_mrc(tmp_path / "tilts.mrc", SERIES.images + 1000, 11.4)  # the beam's brightness must not matter
    (tmp_path / "tilts.tlt").write_text("".join(f" {angle:.2f}\r\n" for angle in SERIES.angles))
    fit = str(tmp_path / "fit")
    assert main(["fit", "tomography", str(tmp_path / "tilts.mrc"), "--method", "map", "--out", fit]) == 0
    assert main(["export", fit, "--out", str(tmp_path / "out")]) == 0
    volume, spacing = read_mrc(tmp_path / "out/mean.mrc")
    np.testing.assert_allclose(volume, exact[1], atol=exact[2] / 3)
    assert spacing == pytest.approx(11.4)


def test_a_maps_axes_are_put_in_order(tmp_path):
    volume = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
    with mrcfile.new(tmp_path / "turned.map", volume.transpose(1, 2, 0).copy()) as file:
        file.header.maps, file.header.mapr, file.header.mapc = 2, 1, 3
    np.testing.assert_array_equal(read_mrc(tmp_path / "turned.map")[0], volume)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"angles": SERIES.angles[1:]}, "20 angles for 21 tilts"),
        ({"angles": np.radians(SERIES.angles)}, "not radians"),
        ({}, "angles are missing"),
        ({"angles": SERIES.angles, "thickness": 10**6}, "past the limit"),
        ({"angles": SERIES.angles, "energy": lambda volume: volume}, "one number"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(pmr.InputError, match=message):
        pmr.scenario("tomography", SERIES.images, **options)


def test_emd_3197_is_as_good_as_back_projection(real_data):
    problem = pmr.scenario("tomography", density=real_data / "cryo_et/emdb/EMD-3197.map")
    plain = problem.scenario.baseline(problem.data, problem.data).scores.correlation
    assert pmr.fit(problem, "map").evaluate(problem.data).correlation > plain - 0.025
