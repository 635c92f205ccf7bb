"""Competing events, several markers and dropout, as a user meets them."""

import numpy as np
import pandas as pd
import pytest
from helpers import by_ml, quick
from statsmodels.duration.survfunc import CumIncidenceRight

import jvtorch as jv
from jvtorch.analysis.prediction.validation import _at_landmark
from jvtorch.data.reading import read_cohort

CAUSES = {
    "death": "Surv(years, status == 2) ~ value(bili) + age",
    "transplant": "Surv(years, status == 1) ~ value(bili)",
}
MODEL = jv.JointModel(
    "id", "log(bili) ~ year", random="year", time="year", outcome=CAUSES, random_variance=False, baseline="weibull"
)
PLAIN = {"effect_covariates": "0", "random_variance": False, "baseline": "weibull"}


@pytest.fixture(scope="module")
def visits():
    return jv.examples.pbc_like(250, seed=1)


@pytest.fixture(scope="module")
def fit(visits):
    return by_ml(MODEL, visits)


def test_mean_incidence_is_aalen_johansens_and_no_risks_sum_above_one(fit, visits):
    first = visits[visits["year"] == 0]
    curves, found = CumIncidenceRight(first["years"], first["status"]), fit.predict(first, horizon=8)
    expected = [each[curves.times.searchsorted(8) - 1] for each in curves.cinc]
    np.testing.assert_allclose(found[["transplant.risk", "death.risk"]].mean(), expected, atol=0.03)
    np.testing.assert_allclose(found["death.risk"] + found["transplant.risk"] + found["survival"], 1)
    assert (found["survival"] >= 0).all()


def test_being_event_free_later_is_bayes_rule(fit, visits):
    patient = visits.query("id == 3 and year <= 1")
    curve = fit.predict(patient, times=[4, 7])
    expected = curve["death.risk"].diff().iloc[1] / curve["survival"].iloc[0]
    for given in (4, "contact"):
        later = fit.predict(patient.assign(contact=4), horizon=3, event_free_at=given)
        assert later[["since", "by"]].iloc[0].tolist() == [4, 7]
        assert later["death.risk"].iloc[0] == pytest.approx(expected, rel=0.03)


def test_a_lone_cause_says_what_its_risk_ignores(visits):
    lone = by_ml(MODEL.replace(outcome="Surv(years, status == 1) ~ b0"), visits)
    assert "is taken as censoring" in " ".join(str(lone).split())
    with pytest.warns(jv.DataWarning, match="ignore any competing event among status = 0, 2"):
        assert "ignores" in lone.predict(visits.head(3))


def test_nothing_after_a_time_changes_a_prediction_made_then(visits):
    visits = visits.assign(drug=1 * (visits["year"] > visits["id"] % 7)).query("id < 120")
    fit = by_ml(
        MODEL.replace(marker="log(bili) ~ year + drug", random="1", outcome=CAUSES["death"] + " + drug"), visits
    )
    few = visits.query("id < 9")
    changed = few.assign(
        **{name: few[name].mask(few["year"] > 2, 1 - few["drug"] + 3 * (name == "bili")) for name in ("bili", "drug")}
    )
    with pytest.warns(jv.DataWarning, match="ignore"):
        tables = [fit.predict(each, times=[2], horizon=4) for each in (few, changed, few.query("year <= 2"))]
    for other in tables[1:]:
        pd.testing.assert_frame_equal(tables[0], other)


def test_weights_for_censoring_give_aalen_johansens_share(visits):
    encoding, cohort = read_cohort(MODEL.specification, visits, None)
    blank = pd.DataFrame({"death.outcome": 0.0, "transplant.outcome": 0.0}, cohort.ids)
    frame, first = _at_landmark(encoding, cohort, blank, 0, 9)[1], visits[visits["year"] == 0]
    curves = CumIncidenceRight(first["years"], first["status"])
    for name, curve in zip(("transplant", "death"), curves.cinc, strict=True):
        share = np.average(frame[f"{name}.outcome"], weights=frame[f"{name}.weight"])
        assert share == pytest.approx(curve[curves.times.searchsorted(9) - 1], abs=1e-3)


def test_cross_validation_has_rows_for_each_cause(visits):
    table = MODEL.replace(random="1").cross_validate(
        visits, folds=2, landmark=1, horizon=6, method="ml", seed=1, progress=False
    )
    assert table.loc["AUC[death]", "estimate"] > 0.75
    assert {"Brier score[transplant]", "calibration slope[death]"} <= set(table.index)


def test_a_left_out_slope_gets_a_caution(visits):
    model = MODEL.replace(random_variance=True, outcome="Surv(years, status > 0) ~ b0 + log_variance")
    assert "has log_variance but not b1" in " ".join(str(by_ml(model, visits)).split())
    assert "Caution" not in str(by_ml(model.replace(outcome="Surv(years, status > 0) ~ level + b1 + sd"), visits))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"outcome": "Surv(years, status == 2) ~ value(albumen)"}, "marker in value"),
        ({"outcome": "status ~ value(bili)"}, "is for a hazard"),
        ({"time": False}, "needs the model's `time`"),
        ({"marker": {"a": "bili ~ 1", "b": "albumin ~ 1"}, "outcome": "status ~ sd"}, "needs the name of one"),
        ({"random": {"bili": "1"}}, "must be one too"),
        ({"outcome": CAUSES | {"any": "Surv(years, status > 0) ~ age"}}, "more than one of them"),
        ({"outcome": "Surv(years, status == 2) ~ strata(age) + age"}, "cannot be a term too"),
    ],
)
def test_what_cannot_be_meant_is_refused(changes, words, visits):
    with pytest.raises(jv.InputError, match=words):
        by_ml(MODEL.replace(**changes), visits)


@pytest.mark.slow
def test_a_dropout_outcome_recovers_what_leaving_hides():
    """The dropout is drawn by plain NumPy. Those who fluctuate most leave first, and take their outcome with them."""
    random, size = np.random.default_rng(0), 4000
    b0, u = random.normal(0, 1, size), random.normal(-0.5, 0.8, size)
    left = random.exponential(size=size) / np.exp(-1.2 + 1.2 * (u + 0.5))
    w = np.where(left > 3, random.random(size) < 1 / (1 + np.exp(0.5 - 0.5 * b0 - u)), np.nan)
    people = pd.DataFrame(
        {"id": range(size), "b0": b0, "u": u, "end": left.clip(max=6), "left": 1 * (left < 6), "w": w}
    )
    rows = people.merge(pd.DataFrame({"t": range(7)}), how="cross").query("t <= end")
    rows["y"] = rows.pop("b0") + np.exp(rows.pop("u") / 2) * random.normal(size=len(rows))
    model = jv.JointModel("id", "y ~ 1", time="t", outcome="w ~ b0 + log_variance")
    truth = {"log_variance[Intercept]": -0.5, "random_sd[log_variance]": 0.8, "w.outcome[log_variance]": 1}
    truth |= {"w.outcome[b0]": 0.5, "out.outcome[log_variance]": 1.2, "out.baseline[shape]": 1}
    both = model.replace(
        outcome={"w": "w ~ b0 + log_variance", "out": "Surv(end, left) ~ log_variance"}, baseline="weibull"
    )
    table, plain = (quick(each, rows, method="svi").summary() for each in (both, model))
    assert (abs(table["mean"] - pd.Series(truth)) / table["sd"]).max() < 3
    assert plain.loc["log_variance[Intercept]", "97.5%"] < -0.65


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "arguments", "expected", "estimates"),
    [
        ("pbc", {"marker": {"a": "log(bili) ~ year", "b": "albumin ~ year"}, "baseline": "spline"}, -2386.295, {}),
        (
            "pbc",
            {
                "marker": "log(bili) ~ year",
                "outcome": "Surv(years, status == 2) ~ value(bili) + slope(bili) + drug + age50",
            },
            -1889.92,
            {"outcome[value(bili)]": 1.217, "outcome[slope(bili)]": 2.06},
        ),
        (
            "aids",
            {
                "subject": "patient",
                "marker": "CD4 ~ obstime + obstime:ddI",
                "outcome": "Surv(Time, death) ~ value(CD4) + ddI",
            },
            -4327.378,
            {"outcome[value(CD4)]": -0.2807},
        ),
    ],
)
def test_maximum_likelihood_equals_jm_and_nlme(data, arguments, expected, estimates, shared):
    frame, time = jv.read(shared / f"data/{data}.csv"), {"pbc": "year", "aids": "obstime"}[data]
    fit = by_ml(
        jv.JointModel(**{"subject": "id", "random": time, "time": time} | PLAIN | arguments),
        frame.assign(ddI=frame["drug"] == "ddI"),
    )
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(expected, abs=0.02)
    for name, value in estimates.items():
        assert abs(fit.summary().loc[name, "mean"] - value) < 0.1 * fit.summary().loc[name, "sd"]
