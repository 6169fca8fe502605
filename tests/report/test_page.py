import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html import unescape

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from scipy import stats

import pyrometer as pmr
from pyrometer.inference.posterior import Draws
from pyrometer.inference.scenario import Scenario
from pyrometer.models import SCENARIOS
from pyrometer.models.house_prices.simulate import simulate
from pyrometer.report import page
from pyrometer.report.pictures import PICTURES
from tests import zoo
from tests.saved.small import SMALL, fitted

MARKUP, MATHS, CHINESE = "</svg><script>", r"$\bad{$", "面积"


@pytest.fixture(scope="module")
def houses():
    table = simulate(0, 200).rename(columns={"area": CHINESE, "age": MATHS, "bedrooms": MARKUP})
    methods = {"normal": "normal", "_<i>$x$": "nuts", "gumbel": "gumbel"}
    return pmr.compare(pmr.scenario("house_prices", table, terms="linear"), methods)


@pytest.fixture(scope="module")
def two_modes(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "page.html"
    pmr.compare("bimodal", ["normal"]).report(path)
    return path


def headings(html):
    return re.findall("<h3>(.*?)</h3>", html)


def test_the_page_leads_with_the_verdict_and_keeps_text_as_text(houses, tmp_path):
    houses.report(tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text("utf-8")
    head = unescape(html[: html.index("<svg")])
    assert re.search(r"Use <span[^>]*>_<i>\$x\$</span>", head)
    assert "sds are too small" in head and "discrete latents" in head
    assert len(headings(html)) == html.count("<svg") == 10
    assert "<script" not in html and "<i>$" not in html
    assert {CHINESE, MATHS, MARKUP, "_<i>$x$"} <= set(map(unescape, re.findall(">([^<]*)</text>", html)))
    assert not re.search(r"""(src|href)=["'](?!#|data:)|url\((?!#)|@import""", html)


def test_figures_keep_their_colours_and_touch_no_global_state(houses):
    with matplotlib.rc_context({"text.usetex": True, "lines.linewidth": 9}):
        before = matplotlib.rcParams.copy()
        figures = [draw(houses) for draw in (pmr.plot.posteriors, pmr.plot.elbo, pmr.plot.calibration)]
        assert dict.__eq__(matplotlib.rcParams, before)
    for figure in figures:
        assert isinstance(figure, Figure) and figure.canvas.manager is None
        assert "#e69f00" in {to_hex(line.get_color()) for line in figure.axes[0].lines}
    assert figures[1]._repr_png_().startswith(b"\x89PNG")


def test_the_sd_ratios_drawn_are_those_of_the_table(houses):
    dots = np.concatenate([line.get_xdata() for line in pmr.plot.sd_ratios(houses).axes[0].lines[1:]])
    row = houses.table.loc["normal"]
    assert (dots.min(), dots.max()) == pytest.approx((row.sd_ratio_min, row.sd_ratio_max))


@pytest.mark.parametrize("name", SCENARIOS)
def test_each_scenario_has_its_own_picture(name):
    fit = fitted(name)
    for draw in PICTURES[name].values():
        assert draw(fit).axes[0].has_data()
    if type(fit.scenario).outcomes is not Scenario.outcomes:
        assert pmr.plot.predictions(fit, SMALL[name].data(1)).axes[0].has_data()


def test_a_large_posterior_shows_the_scalar_that_is_wrong(houses):
    right = np.random.default_rng(0).normal(size=(1, 200, 5000))
    wrong = right.copy()
    wrong[..., 4321] *= 0.3
    wrong[0, 0, 7] = np.inf
    fits = {
        name: replace(fit, posterior=Draws({"z": values}), scenario=None, problem=None)
        for (name, fit), values in zip(houses.fits.items(), (wrong, right), strict=True)
    }
    titles = [axes.get_title("left") for axes in pmr.plot.posteriors(replace(houses, fits=fits)).axes]
    assert titles[:2] == ["z[7]", "z[4321]"] and len(titles) == 9


def test_exact_bare_and_failed_comparisons_give_a_page():
    exact = page.page(pmr.compare("fault_diagnosis", ["exact"]))
    assert headings(exact) == ["Method by method", "The likeliest faults"]
    bare = page.page(pmr.compare(pmr.Problem(zoo.rows_model, torch.zeros(2)), ["map"]))
    assert headings(bare) == ["Method by method"]
    failed = page.page(pmr.compare("retention", ["exact", "gumbel"]))
    assert "No method passed" in failed and failed.count(">Failed<") == 2


def test_a_picture_that_breaks_does_not_cost_the_page(houses, monkeypatch):
    monkeypatch.setattr(page, "_CHAPTERS", {"One": [(lambda view: 1 / 0, "Broken", "")]})
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        assert headings(page.page(houses)) == ["Broken", "What moves the price"]


def test_a_picture_that_does_not_apply_says_why(houses):
    fit = houses.fits["normal"]
    for draw in (pmr.plot.traces, pmr.plot.sd_ratios, pmr.plot.cost, pmr.plot.calibration, pmr.plot.triage):
        with pytest.raises(pmr.Unsupported, match="needs"):
            draw(fit)
    with pytest.raises(pmr.InputError, match="Did you mean 'sigma'"):
        pmr.plot.posteriors(fit, "sigm")


def test_notebooks_show_the_verdict(houses):
    for shown in (houses, houses.fits["normal"]):
        html = shown._repr_html_()
        assert "Do not trust" in html and "<table" in html and "<script" not in html


def test_matplotlib_waits_until_a_plot_is_asked_for():
    script = "import sys, pyrometer.api; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


PROBE = """<script>
for (const [id, value] of [["mean", 4], ["sd", 2]]) {
  document.getElementById(id).value = value;
  document.getElementById(id).dispatchEvent(new Event("input"));
}
const read = (id) => Number(document.getElementById(id).textContent.replace("−", "-"));
document.title = JSON.stringify({
  terms: ["expected", "entropy", "elbo", "kl"].map(read),
  heights: [...document.querySelectorAll("figure svg")].map((svg) => svg.getBoundingClientRect().height),
  overflow: document.documentElement.scrollWidth - innerWidth,
});
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_sliders_in_a_browser(two_modes, tmp_path):
    (probed := tmp_path / "probed.html").write_text(two_modes.read_text("utf-8") + PROBE, "utf-8")
    flags = ["--headless", "--dump-dom", "--no-first-run", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += [f"--disable-{each}" for each in ("gpu", "quic", "background-networking", "component-update", "sync")]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = ["chromium", *flags, "--window-size=500,900", probed.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    seen = json.loads(re.search("<title>(.*?)</title>", dom)[1])
    guide = stats.norm(4, 2)
    expected = guide.expect(lambda x: np.log(stats.norm.pdf(x, [0, 5]) @ [0.3, 0.7]), lb=-16, ub=24)
    elbo = expected + guide.entropy()
    assert seen["terms"] == pytest.approx([expected, guide.entropy(), elbo, -elbo], abs=6e-4)
    assert len(seen["heights"]) == 4 and min(seen["heights"]) > 100
    assert seen["overflow"] <= 0
