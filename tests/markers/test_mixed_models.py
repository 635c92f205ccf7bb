"""Maximum likelihood, the marker's structures, and their comparators."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import torch
from helpers import by_ml, posterior_of, quick, ragged

import jvtorch as jv
from jvtorch.analysis.analysed import Analysed
from jvtorch.cli.main import main
from jvtorch.examples import CASES, cohort

ORTHODONT = {"subject": "Subject", "marker": "distance ~ Sex * age"}
REFERENCES = [
    ("sleepstudy", {"subject": "Subject", "marker": "Reaction ~ Days", "random": "Days"}, -875.9697),
    (
        "paquid",
        {"subject": "ID", "marker": "CESD ~ I((age - 65) / 10) * male", "random": "I((age - 65) / 10)"},
        -7056.652,
    ),
    ("orthodont", ORTHODONT, -214.3195),
    ("orthodont", ORTHODONT | {"variance": "Sex"}, -204.6762),
    ("orthodont", ORTHODONT | {"random": "0", "residual": "ar1", "time": "age"}, -220.3405),
    (
        "orthodont",
        ORTHODONT | {"random": "0", "residual": "unstructured", "time": "age", "variance": "C(age)"},
        -209.7385,
    ),
]
MIXED = jv.JointModel("id", "y ~ t + z", random="t", random_variance=False, time="t")


@pytest.mark.parametrize(("name", "arguments", "expected"), REFERENCES)
def test_published_log_likelihoods(name, arguments, expected, shared):
    fit = by_ml(jv.JointModel(**arguments, random_variance=False), jv.read(shared / "data" / f"{name}.csv"))
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(expected, abs=0.002)
    assert not fit.summary()["boundary"].any()


REISBY = {"subject": "id", "marker": "hamd ~ week * endog", "variance": "week + endog", "between_variance": "endog"}
AGE = "I((age - 65) / 10)"
BY_POINTS = {
    "limits": (
        "paquid",
        {"subject": "ID", "marker": f"CESD ~ {AGE} + male", "random": AGE, "limits": (0, None)},
        -6551.766,
    ),
    "t": (
        "pbc",
        {"subject": "id", "marker": "albumin ~ year", "random": "year", "distribution": "student_t"},
        -816.963,
    ),
    "between": ("reisby", REISBY, -1134.4997),
    "mixregls": ("reisby", REISBY | {"random_variance": True}, -1122.2946),
}


@pytest.mark.parametrize(("name", "arguments", "expected"), BY_POINTS.values(), ids=BY_POINTS)
def test_published_log_likelihoods_by_points(name, arguments, expected, shared):
    fit = by_ml(jv.JointModel(**{"random_variance": False} | arguments), jv.read(shared / "data" / f"{name}.csv"))
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(expected, abs=0.02)


def test_the_mixed_model_equals_statsmodels():
    visits = cohort("mixed", 200)
    fit, other = by_ml(MIXED, visits), smf.mixedlm("y ~ t + z", visits, groups="id", re_formula="t").fit(reml=False)
    table = fit.summary().iloc[:3]
    np.testing.assert_allclose([fit.log_likelihood, fit.aic, fit.bic], [other.llf, other.aic, other.bic], atol=1e-3)
    np.testing.assert_allclose(table["mean"], other.fe_params, atol=1e-4)
    np.testing.assert_allclose(table["sd"], other.bse_fe, rtol=2e-3)
    np.testing.assert_allclose(table[["2.5%", "97.5%"]], other.conf_int().iloc[:3], atol=1e-3)
    design = np.array([[1, 0], [1, 4]])
    between = design @ other.cov_re.to_numpy() @ design.T
    np.testing.assert_allclose(fit.within_covariance([0, 4]), between + other.scale * np.eye(2), rtol=2e-3)
    np.testing.assert_allclose(
        fit.icc([0, 4])["icc"], between.diagonal() / (between.diagonal() + other.scale), rtol=2e-3
    )
    own = pd.DataFrame(other.random_effects).T + other.fe_params[:2].to_numpy()
    np.testing.assert_allclose(fit.subject_effects()[["b0", "b1"]], own, atol=0.04)
    with pytest.raises(jv.InputError, match="method='ml'"):
        _ = Analysed(replace(fit.result, maximum=None), None).aic


def test_the_implied_covariance_is_that_of_simulated_subjects():
    model = CASES["ar1"].model.replace(variance="t + z", outcome=None)
    fit = by_ml(model, cohort("ar1", 400))
    design = pd.DataFrame({"id": np.repeat(np.arange(60_000), 3), "t": np.tile([0, 1, 4], 60_000)})
    design["z"] = np.where(design["id"] == 0, 0, 1.5)
    simulated = model.simulate(design, fit.summary()["mean"], seed=0).pivot(index="id", columns="t", values="y")
    np.testing.assert_allclose(fit.within_covariance([0, 1, 4], {"z": 1.5}), simulated.cov(), rtol=0.03)
    np.testing.assert_allclose(
        fit.within_covariance([0, 1, 4], {"z": 1.5}, correlation=True), simulated.corr(), atol=0.01
    )


@pytest.mark.parametrize(("residual", "random"), [("ar1", "1"), ("unstructured", "0"), ("independent", "t")])
def test_forecasts_equal_the_conditional_normal(residual, random):
    model = MIXED.replace(marker="y ~ t", random=random, residual=residual, variance="t")
    fit = by_ml(model, cohort("ar1", 3000))
    patient = pd.DataFrame({"id": 1, "t": [0, 1, 3], "y": [5.5, 3.0, 5.2]})
    covariance, (intercept, slope) = fit.within_covariance([0, 1, 3, 4]).to_numpy(), fit.summary()["mean"].iloc[:2]
    weights = np.linalg.solve(covariance[:3, :3], covariance[:3, 3])
    mean = intercept + 4 * slope + weights @ (patient["y"] - intercept - slope * patient["t"])
    reach = 1.96 * np.sqrt(covariance[3, 3] - weights @ covariance[:3, 3])
    found = fit.predict(patient, times=[4]).iloc[0]
    assert found["marker"] == pytest.approx(mean, abs=0.02)
    np.testing.assert_allclose(found[["marker_lower", "marker_upper"]], [mean - reach, mean + reach], atol=0.1 * reach)


def test_ignored_serial_correlation_is_caught_and_modelled_serial_correlation_is_not():
    model, visits = CASES["ar1"].model, cohort("ar1", 400)
    assert by_ml(model, visits).check()["passed"].all()
    assert not by_ml(model.replace(residual="independent"), visits).check().loc["serial correlation", "passed"]


def test_ar1_and_variance_covariates_change_only_by_the_units():
    model, visits = CASES["ar1"].model.replace(variance="t + z"), cohort("ar1", 200)
    first = by_ml(model, visits)
    other = visits.assign(t=365 * visits["t"] + 19_000, z=3 * visits["z"] + 40).sample(frac=1, random_state=0)
    second = by_ml(model, other)
    assert second.log_likelihood == pytest.approx(first.log_likelihood, abs=1e-4)
    columns = ["mean", "2.5%", "97.5%"]
    old, new = (fit.summary()[columns] for fit in (first, second))
    np.testing.assert_allclose(new.loc["residual_corr"] ** 365, old.loc["residual_corr"], atol=1e-3)
    np.testing.assert_allclose(new.loc["log_variance[z]"] * 3, old.loc["log_variance[z]"], atol=1e-3)
    np.testing.assert_allclose(new.loc["outcome[log_variance]"], old.loc["outcome[log_variance]"], atol=2e-3)


def no_spread(column):
    """A marker whose subjects differ less in `column` than noise alone would make them."""
    visits = pd.DataFrame({"id": np.repeat(np.arange(60), 5), "t": np.tile(np.arange(5) - 2, 60), "one": 1})
    random = np.random.default_rng(0)
    noise, direction = random.normal(size=(60, 5)), visits[column].to_numpy()[:5]
    noise -= np.outer(noise @ direction, direction) / (direction @ direction)
    return visits.assign(y=(noise + (column == "t") * random.normal(size=(60, 1))).flatten())


@pytest.mark.parametrize(
    ("visits", "arguments", "expected"),
    [
        (no_spread("one"), {}, "random_sd[b0]"),
        (no_spread("t"), {"random": "t", "correlate": "none"}, "random_sd[b1]"),
        (no_spread("t"), {"random": "t"}, "random_corr[b0,b1]"),
        (no_spread("one"), {"random": "0", "residual": "ar1", "time": "t"}, "residual_corr"),
    ],
)
def test_an_estimate_on_the_boundary_is_reported(visits, arguments, expected, tmp_path):
    with pytest.warns(jv.PriorWarning, match="On the boundary"):
        fit = by_ml(jv.JointModel("id", "y ~ t", random_variance=False, **arguments), visits)
    table = fit.summary()
    assert fit.converged
    assert table.loc[expected, "boundary"]
    assert table.loc[expected, ["sd", "2.5%", "97.5%"]].isna().all()
    assert table.loc["mean[t]", ["sd", "2.5%", "97.5%"]].notna().all()
    assert expected in str(fit).split("On the boundary")[1]
    assert np.isfinite(fit.predict(visits, times=[3])).all(axis=None)
    assert np.isfinite(fit.icc()).all(axis=None)
    if expected in ("random_sd[b0]", "residual_corr"):
        assert fit.log_likelihood == pytest.approx(smf.ols("y ~ t", visits).fit().llf, abs=1e-3)


def test_a_separated_outcome_has_no_maximum():
    visits = cohort("binary", 80)
    with pytest.warns(jv.ConvergenceWarning, match=r"rises without end, in .*outcome\[z\]"):
        fit = by_ml(MIXED.replace(outcome="w ~ b0 + z"), visits.assign(w=visits["z"] > 0))
    assert not fit.converged


@pytest.mark.parametrize(
    ("arguments", "change", "message"),
    [
        ({"random": "1", "residual": "unstructured"}, {}, "not identified. A random intercept"),
        ({"random": "0 + t", "residual": "unstructured", "variance": "C(t)"}, {}, "not identified"),
        ({"random": "C(t)"}, {}, "not identified|does not vary"),
        ({"residual": "ar1"}, {"t": lambda visits: visits["t"] // 2}, r"Two visits share t = '0' \(subject"),
        ({"residual": "ar1"}, {"t": lambda visits: visits["t"] / 365}, "smaller units"),
        ({"residual": "unstructured"}, {"t": lambda visits: visits["t"] + visits["z"]}, "common grid"),
        ({"residual": "ar1", "time": None}, {}, "needs the model's `time`"),
        ({"residual": "AR(1)"}, {}, "Did you mean 'ar1'"),
        ({"variance": "0 + z"}, {}, "needs its intercept"),
        ({"variance": "z + I(2 * z)"}, {}, "`variance` are collinear"),
        ({"outcome": "w ~ sd"}, {}, "random_variance=False"),
        ({"outcome": "w ~ level", "random": "0"}, {}, "random='0'"),
        ({"priors": {"residual_corr": "lkj(2)"}}, {}, "has no residual_corr"),
    ],
)
def test_a_structure_without_meaning_is_refused(arguments, change, message):
    with pytest.raises(jv.InputError, match=message):
        by_ml(MIXED.replace(**arguments), cohort("mixed", 40).assign(**change))


def test_a_random_intercept_beside_unstructured_residuals_is_flagged_in_the_joint_model(hurried):
    with pytest.warns(jv.PriorWarning, match="Barely identified"):
        fit = quick(CASES["ar1"].model.replace(residual="unstructured"), cohort("ar1", 50))
    assert "Barely identified" in str(fit)
    with pytest.raises(jv.InputError, match="not on the grid"):
        fit.predict(pd.DataFrame({"id": [1], "t": 0.5, "y": 4, "z": 0}))


def test_one_long_series_does_not_pad_the_rest():
    visits = ragged([3] * 300 + [2000]).assign(y=lambda each: np.random.default_rng(0).normal(size=len(each)))
    _, posterior, _ = posterior_of(jv.JointModel("id", "y ~ t", variance="dose"), visits)
    assert sum(chunk.series.mask.numel() for chunk, _ in posterior.likelihood.chunks._chunks[torch.float32][0]) == len(
        visits
    )


def test_least_squares_and_gee_equal_statsmodels_on_the_plain_formula():
    visits = cohort("ar1", 80).sample(frac=1, random_state=0)
    table = MIXED.population_mean(visits, working=["independence", "exchangeable", "ar1", "unstructured"])
    others = {
        "least squares": smf.ols("y ~ t + z", visits).fit(),
        "GEE, exchangeable": smf.gee("y ~ t + z", "id", visits, cov_struct=sm.cov_struct.Exchangeable()).fit(),
    }
    for method, other in others.items():
        np.testing.assert_allclose(table.loc[method, ["estimate", "se"]].T, [other.params, other.bse], rtol=1e-4)
    assert table["se"].notna().all()
    assert table.loc[("GEE, independence", "mean[z]"), "se"] > 1.5 * table.loc[("least squares", "mean[z]"), "se"]


def test_the_command_fits_by_maximum_likelihood(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(jv.Fit, "report", lambda *arguments: None)
    cohort("ordinal", 150).to_csv(tmp_path / "visits.csv", index=False)
    (tmp_path / "model.toml").write_text(
        '[data]\npath = "visits.csv"\n[model]\nsubject = "id"\nmarker = "y ~ t"\nrandom_variance = false\n'
        'outcome = "w ~ b0"\nfamily = "ordinal"\nlevels = ["none", "mild", "severe"]\n'
    )
    assert main(["fit", str(tmp_path / "model.toml"), "--out", str(tmp_path), "--method", "ml", "--quiet"]) == 0
    assert f"AIC {jv.load(tmp_path / 'fit.jvt').aic:,.3f}" in capsys.readouterr().out
    assert "cutpoint[mild|severe]" in (tmp_path / "summary.csv").read_text()


def test_a_singular_joint_fit_can_be_reported(tmp_path):
    fit = by_ml(jv.JointModel("id", "y ~ t", random="t"), no_spread("t"))
    assert fit.summary()["boundary"].any()
    fit.report(tmp_path / "report.html")
    assert "On the boundary" in (tmp_path / "report.html").read_text()
