"""The code in the README, the docs and examples/. Run with `pytest -m examples`."""

import re
import runpy
from pathlib import Path

import pyro
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.examples
@pytest.mark.parametrize("path", [*filter(blocks, PAGES), *sorted(ROOT.glob("examples/*.py"))], ids=lambda p: p.name)
def test_it_runs_and_shows_something(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [path.name])
    with pyro.get_param_store().scope():
        if path.suffix == ".py":
            runpy.run_path(str(path), run_name="__main__")
        else:
            exec(compile("\n".join(blocks(path)), str(path), "exec"), {"__name__": "__main__"})
    assert capsys.readouterr().out or any(tmp_path.rglob("*"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
