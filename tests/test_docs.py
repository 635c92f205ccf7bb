"""The Python in the README and the docs runs, on smaller cohorts and shorter chains."""

import re

import pytest
from conftest import ROOT

import jvtorch as jv
from jvtorch.cli.main import main

PAGES = [
    path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if "```python" in path.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_code_runs(page, hurried, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("hrs_like", "paper_simulation"):
        monkeypatch.setattr(getattr(jv.examples, name), "__defaults__", (250, 0))
    monkeypatch.setattr(jv.examples.cohort, "__defaults__", (200, 0))
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(code, page.name, "exec"), names)
    assert names["jv"] is jv


def test_the_demo_config_fits_the_example(hurried, tmp_path, monkeypatch):
    monkeypatch.setattr(jv.Fit, "report", lambda *arguments: None)
    assert main(["example", "hrs_like", "--subjects", "250", "--out", str(tmp_path / "a.csv")]) == 0
    main(
        [
            "fit",
            str(ROOT / "configs/hrs_like.toml"),
            "--data",
            str(tmp_path / "a.csv"),
            "--out",
            str(tmp_path),
            "--quiet",
        ]
    )
    assert "outcome[variance']" in (tmp_path / "summary.csv").read_text()


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
