"""Every family and structure, by every method, through every call."""

import numpy as np
import pandas as pd
import pytest
from helpers import quick

import jvtorch as jv
from jvtorch.analysis import subject_effects
from jvtorch.analysis.checks import predictive as predictive_checks
from jvtorch.analysis.prediction import risks
from jvtorch.density import renewed
from jvtorch.examples import CASES, MARKER_CASES, cohort
from jvtorch.inference import svi
from jvtorch.integrals import collapsed
from jvtorch.integrals.base import Quadrature
from jvtorch.integrals.points import checked, integrator, weighed
from jvtorch.report import page

MODELS = {name: (name, case.model) for name, case in CASES.items()} | {
    "survival, ar1, variance, spline in b0": (
        "delayed_entry",
        CASES["delayed_entry"].model.replace(
            random="1", time="t", residual="ar1", variance="z", outcome="Surv(entry, end, w) ~ rcs(b0) + log_variance"
        ),
    ),
    "nominal, unstructured": (
        "nominal",
        CASES["nominal"].model.replace(random="0", residual="unstructured", outcome="w ~ variance + z"),
    ),
    "count, mixed, curved": (
        "negative_binomial",
        CASES["negative_binomial"].model.replace(random_variance=False, outcome="w ~ b0:b1 + b1", correlate="none"),
    ),
    "ordinal, no effects": (
        "ordinal",
        CASES["ordinal"].model.replace(random="0", random_variance=False, variance="t", outcome="w ~ z"),
    ),
}
MODELS |= {name: (name, case.model) for name, case in MARKER_CASES.items()}
MODELS |= {
    name: (case, CASES[case].model.replace(**changes))
    for name, case, changes in [
        ("t, delayed entry", "delayed_entry", {"distribution": "student_t", "random": "1", "effect_covariates": "z"}),
        (
            "t, nominal, unstructured",
            "nominal",
            {"distribution": "student_t", "random": "0", "residual": "unstructured", "outcome": "w ~ sd"},
        ),
        ("variance_slope", "variance", {"random": "1", "random_variance": "t", "outcome": "w ~ b0 + u1"}),
        ("transform, ar1, count", "negative_binomial", {"transform": "spline", "random": "1", "residual": "ar1"}),
        ("limits, survival, curved", "survival", {"limits": ("entry", 6), "outcome": "Surv(end, w) ~ rcs(level) + sd"}),
        ("between, ordinal", "ordinal", {"between_variance": "t", "outcome": "w ~ level + variance"}),
        (
            "slope, inertia, gaussian",
            "gaussian",
            {
                "random": "1",
                "random_variance": "t",
                "residual": "ar1",
                "random_inertia": True,
                "effect_covariates": "z",
            },
        ),
        (
            "t, no effects",
            "poisson",
            {"distribution": "student_t", "random": "0", "random_variance": False, "outcome": None, "family": "binary"},
        ),
    ]
}


@pytest.fixture
def few_draws(hurried, monkeypatch):
    monkeypatch.setattr(predictive_checks, "REPLICATES", 12)
    monkeypatch.setattr(risks, "RISK_DRAWS", 20)
    monkeypatch.setattr(subject_effects, "POPULATION_DRAWS", 2)
    monkeypatch.setattr(svi, "STAGE_STEPS", 4)
    monkeypatch.setattr(collapsed, "EFFECT_NODES", 11)
    monkeypatch.setattr(renewed, "LEAST_REFERENCE", 32)
    monkeypatch.setattr(Quadrature, "tolerance", np.inf)
    monkeypatch.setattr(checked, "MOST_EXACT", 0)
    monkeypatch.setattr(weighed, "COUNTS", (16, 32))
    monkeypatch.setattr(integrator, "LEAST_POINTS", 32)
    monkeypatch.setattr(page, "_image", lambda figure, description: description)


def assert_finite(frame):
    assert len(frame) > 0
    assert np.isfinite(frame.select_dtypes("number")).all(axis=None), frame


METHODS = ["hmc", pytest.param("svi", marks=pytest.mark.slow), "ml"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", MODELS)
def test_every_call_works(name, method, few_draws, tmp_path):
    case, model = MODELS[name]
    # With 100 subjects, this likelihood peaks at a correlation of 1, where the outcome's effects have no intervals.
    size = 40 if method != "ml" else 200 if name == "inertia" else 100
    visits, has_outcome = cohort(case, size, seed=1), model.specification.outcome is not None
    with pytest.raises(jv.Stopped):
        quick(model, visits, method=method, checkpoint=tmp_path / "run.jvt", max_time=0)
    fit = quick(model, visits, method=method, checkpoint=tmp_path / "run.jvt", draws=None if method == "hmc" else 80)
    assert list(fit.summary().index) == list(fit.draws.columns[2:])
    assert_finite(fit.draws)
    assert fit.summary().index[-1] in str(fit)
    assert "Priors" in str(model)

    fit.save(tmp_path / "fit.jvt")
    loaded, few = jv.load(tmp_path / "fit.jvt"), visits[visits["id"] < 4].drop(columns=["w", "end"], errors="ignore")
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())
    assert_finite(batch := fit.predict(few, times=[2, 5]))
    pd.testing.assert_frame_equal(loaded.predict(few[few["id"] == 2], times=[2, 5]), batch.loc[[2]], rtol=1e-8)
    simulated = loaded.simulate(visits, seed=1)
    assert simulated["y"].notna().mean() > 0.5
    assert not simulated["y"].equals(visits["y"])
    if has_outcome:
        assert_finite(loaded.predict(few))
        assert_finite(effects := loaded.effects())
        assert (effects["2.5%"] <= effects.iloc[:, 0]).all()
        assert simulated["w"].notna().all()
    assert_finite(fit.check())
    if method != "ml":
        return
    # The rest sees only draws, and so cannot tell the methods apart.
    for table in (fit.subject_effects(), fit.fitted(), fit.icc(), fit.within_covariance(), model.check_priors(visits)):
        assert_finite(table)
    assert jv.plots.fitted(fit).axes
    assert_finite(fit.loo().iloc[:, :2])
    fit.report(tmp_path / "report.html", individuals=True)
    assert "Covariance within a subject" in (tmp_path / "report.html").read_text()
