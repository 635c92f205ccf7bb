"""The complementary log-log family. `test_family_densities` compares its integral with brute force."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import by_ml

import jvtorch as jv
from jvtorch.examples import CASES, cohort, design

MODEL = CASES["binary"].model.replace(family="cloglog")


def test_without_latent_terms_it_equals_statsmodels():
    visits, model = cohort("binary", 300), MODEL.replace(outcome="w ~ z", random="1", random_variance=False)
    people = visits.groupby("id").first()
    other = sm.GLM(people["w"], sm.add_constant(people["z"]), sm.families.Binomial(sm.families.links.CLogLog())).fit()
    fit, marker = by_ml(model, visits), by_ml(model.replace(outcome=None, family="binary"), visits)
    assert fit.log_likelihood - marker.log_likelihood == pytest.approx(other.llf, abs=1e-3)
    for method in ("joint", "least squares"):
        np.testing.assert_allclose(fit.comparators().loc[method, "estimate"], other.params, atol=1e-3)


def test_it_recovers_the_rate_of_a_hidden_event_time_and_saves(tmp_path):
    random, size = np.random.default_rng(0), 2500
    b0, u = random.normal(4, 0.9, size), random.normal(-0.7, 0.6, size)
    w = random.exponential(size=size) < np.exp(-2.5 + 0.5 * b0 + 0.6 * u)
    visits = design(size).assign(w=lambda each: w[each["id"]])
    visits["y"] = b0[visits["id"]] + np.exp(u[visits["id"]] / 2) * random.normal(size=len(visits))
    fit = by_ml(MODEL.replace(random="1"), visits)
    found = fit.summary().filter(like="outcome", axis=0)
    np.testing.assert_array_less((found["mean"] - [-2.5, 0.5, 0.6, 0]).abs(), 3 * found["sd"])
    assert set(fit.effects()["scale"]) == {"hazard ratio"}
    assert fit.predict(visits)["risk"].mean() == pytest.approx(w.mean(), abs=0.01)
    assert fit.check()["passed"].all()
    fit.save(tmp_path / "fit.jvt")
    pd.testing.assert_frame_equal(jv.load(tmp_path / "fit.jvt").effects(), fit.effects())
