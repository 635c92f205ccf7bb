"""The Python in the README and the docs runs, on smaller cohorts and shorter chains."""

import math
import re

import pytest
from conftest import ROOT

import jvtorch as jv
from jvtorch.analysis.robustness import rivals
from jvtorch.cli.main import main
from jvtorch.fitting.result import Result
from jvtorch.integrals.base import Quadrature

PAGES = [
    path for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))] if "```python" in path.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_the_code_runs(page, hurried, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Result, "problems", [])
    monkeypatch.setattr(rivals, "RIVALS", {"wider priors": rivals.wider_priors})
    monkeypatch.setattr(Quadrature, "tolerance", math.inf)
    for name, size in {"hrs_like": 250, "paper_simulation": 250, "pbc_like": 100, "diary": 50}.items():
        monkeypatch.setattr(getattr(jv.examples, name), "__defaults__", (size, 0))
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
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
