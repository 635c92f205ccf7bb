"""The command against reference posteriors from other samplers."""

import tomllib

import pandas as pd
import pytest
from helpers import assert_matches, quick

import jvtorch as jv
from jvtorch.cli.main import main

CASES = ["paper_simulation", "paquid_dementia"]
SLOW = ("hrs_like", "hrs_like_vague", "heavy_tails", "paquid_ceiling", "pbc_competing", "pbc_three_markers")
CASES += [pytest.param(case, marks=pytest.mark.slow) for case in SLOW]


def run(shared, case, folder, *options):
    status = main(
        ["fit", str(shared / "cases" / f"{case}.toml"), "--out", str(folder), "--seed", "1", "--quiet", *options]
    )
    found = pd.read_csv(folder / "summary.csv", index_col="parameter")
    expected = pd.read_csv(shared / "cases" / f"{case}.expected.csv", index_col="parameter")
    assert sorted(found.index) == sorted(expected.index)
    return status, found.loc[expected.index], expected


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    monkeypatch.setattr(jv.Fit, "report", lambda *arguments, **options: None)


@pytest.mark.parametrize("case", CASES)
def test_hmc_matches(case, shared, tmp_path, capsys):
    status, found, expected = run(shared, case, tmp_path)
    assert status == 0
    assert_matches(found, expected)
    led = jv.load(tmp_path / "fit.jvt").prior_led
    if case == "hrs_like_vague":
        assert {"outcome[b0]", "outcome[b1]", "outcome[b2]"} <= set(led)
        assert "The prior is deciding" in capsys.readouterr().out
    if case == "paper_simulation":
        assert led == []


@pytest.mark.parametrize("case", CASES)
def test_svi_is_close(case, shared, tmp_path):
    status, found, expected = run(shared, case, tmp_path, "--method", "svi")
    assert status == 0
    assert ((found["mean"] - expected["mean"]).abs() <= 0.25 * expected["sd"]).all()
    assert (found["sd"] / expected["sd"]).between(0.8, 1.2).all()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["paper_simulation", "paquid_dementia", "hrs_like"])
def test_the_fewest_renewed_points_match_too(case, shared):
    config = tomllib.loads((shared / "cases" / f"{case}.toml").read_text())
    fit = quick(jv.JointModel(**config["model"]), jv.read(shared / "cases" / config["data"]["path"]), points=4)
    assert fit.converged
    assert "4 renewed points" in str(fit)
    assert_matches(fit.summary(), pd.read_csv(shared / "cases" / f"{case}.expected.csv", index_col="parameter"))
