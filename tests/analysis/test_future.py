"""Nothing that happens after a time enters what is said at that time."""

import numpy as np
import pandas as pd
import pytest
from helpers import by_ml, encode

import jvtorch as jv
from jvtorch.analysis.prediction import risks
from jvtorch.examples import CASES, cohort

pytestmark = pytest.mark.filterwarnings("error::jvtorch.errors.DataWarning")
HAZARD = jv.JointModel("id", "y ~ t", time="t", outcome="Surv(end, w) ~ b0", baseline="weibull", random_variance=False)


def with_dose(visits):
    return visits.assign(dose=np.random.default_rng(0).normal(size=len(visits)))


def another_future(visits, time, seed):
    """After `time`, visits are lost, added and moved, and all their values change."""
    random = np.random.default_rng(seed)
    later = visits[visits["t"] > time].sample(frac=1.3, replace=True, random_state=seed)
    later = later.assign(t=time + random.uniform(0.01, 3, len(later)), dose=random.normal(3, 2, len(later)))
    later["y"] = np.where(random.random(len(later)) < 0.2, np.nan, random.normal(6, 3, len(later)))
    return pd.concat([visits[visits["t"] <= time], later]).sample(frac=1, random_state=seed)


@pytest.mark.parametrize(
    "case",
    ["binary", "probit", "ordinal", "nominal", "gaussian", "poisson", "negative_binomial", "survival", "ar1"],
)
def test_changing_the_future_changes_no_prediction(case, monkeypatch):
    monkeypatch.setattr(risks, "RISK_DRAWS", 20)
    model, visits = CASES[case].model, with_dose(cohort(case, 120))
    outcome = model.specification.outcome.replace("log_variance", "first(dose) + last(dose)")
    model = model.replace(outcome=outcome, random="1", random_variance=False, until=9)
    model = model.replace(baseline="weibull") if case == "survival" else model
    # A hazard may use last() only if the visits precede entry. Later ones still reach predict().
    fit = by_ml(model, visits.assign(t=visits["t"] - 5) if case == "survival" else visits)
    patients, options = visits[visits["id"] < 6], {"horizon": 2} if case == "survival" else {}
    for seed, time in enumerate([0, 2.5]):
        expected = fit.predict(patients, times=[time], **options)
        assert expected.notna().all().all()
        changed = another_future(patients, time, seed).assign(w=1, end=time + 0.001)
        pd.testing.assert_frame_equal(fit.predict(changed, times=[time], **options), expected, rtol=1e-9)
        found = fit.predict(changed, times="visits", **options).query("t <= @time")
        pd.testing.assert_frame_equal(found, fit.predict(patients.query("t <= @time"), times="visits", **options))


def test_a_risk_from_the_last_visit_sees_no_later_covariate_or_entry():
    visits = with_dose(cohort("survival", 120))
    model = HAZARD.replace(outcome="Surv(last(t), end, w) ~ b0 + last(dose)", until=2)
    fit = by_ml(model, visits)
    patient = pd.DataFrame({"id": 1, "t": [0, 1, 2], "y": [4.0, 5.0, 3.0], "dose": [0, 1, 9]})
    early = fit.predict(patient, times=[1], horizon=3)
    assert early["since"].item() == 1
    assert early["risk"].item() == pytest.approx(fit.predict(patient.head(2), horizon=3)["risk"].item())

    fit = by_ml(HAZARD.replace(outcome="Surv(end, w) ~ b0 + last(dose)"), visits.assign(t=visits["t"] - 5))
    patient.loc[2, "y"] = np.nan
    for options in ({"horizon": 3}, {"times": [1.5]}):
        pd.testing.assert_frame_equal(fit.predict(patient, **options), fit.predict(patient.head(2), **options))


def test_changing_the_future_changes_no_held_out_risk():
    visits, model = with_dose(cohort("survival", 120)), HAZARD.replace(outcome="Surv(end, w) ~ level + first(dose)")
    options = {"folds": 2, "landmark": 2, "horizon": 3, "method": "ml", "predictions": True, "progress": False}
    expected = model.cross_validate(visits, seed=1, **options).query("fold == 0")
    held_out = visits["id"].isin(expected.index)
    changed = another_future(visits[held_out], 2, 0).assign(end=lambda each: 1.5 * each["end"])
    found = model.cross_validate(pd.concat([visits[~held_out], changed]), seed=1, **options)
    np.testing.assert_allclose(found.loc[expected.index, "risk"], expected["risk"], rtol=1e-9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"outcome": "Surv(end, w) ~ last(dose)"}, r"last\(dose\) comes from after entry.*immortal-time"),
        ({"outcome": "Surv(end, w) ~ b0:I(last(dose) > 0)"}, "immortal-time"),
        ({"outcome": "Surv(end, w) ~ last(dose)", "until": 2}, "immortal-time"),
        ({"outcome": "Surv(end, w) ~ last(dose)", "until": "end"}, "immortal-time"),
        ({"outcome": "Surv(entry, end, w) ~ last(t)"}, "immortal-time"),
        ({"outcome": "Surv(end, w) ~ first(late)"}, r"first\(late\) comes from after entry"),
        ({"outcome": "Surv(t, stop, w) ~ dose"}, "rows that overlap or leave a gap"),
    ],
)
def test_a_hazard_refuses_what_was_unknown_at_entry(changes, message):
    visits = with_dose(cohort("survival", 60))
    visits = visits.assign(late=visits["z"].where(visits["t"] > 1), stop=visits["t"] + 1)
    model = HAZARD.replace(**changes)  # a saved fit of such a model must open
    with pytest.raises(jv.InputError, match=message):
        encode(model, visits)


def test_a_hazard_takes_what_was_known_at_entry():
    visits = with_dose(cohort("survival", 60)).query("end > entry")
    model = HAZARD.replace(outcome="Surv(entry, end, w) ~ first(dose) + last(dose)", until="entry")
    expected = visits.query("t <= entry").groupby("id")["dose"].agg(["first", "last"])
    np.testing.assert_array_equal(encode(model, visits)[1].covariates[:, 1:], expected)
    steady = encode(HAZARD.replace(outcome="Surv(end, w) ~ last(z)"), visits)[1]
    np.testing.assert_array_equal(steady.covariates[:, 1], visits.groupby("id")["z"].first())


@pytest.mark.parametrize(
    ("case", "outcome", "message"),
    [
        ("poisson", "w ~ last(dose) + offset(log(years))", "immortal-time"),
        ("poisson", "w ~ b0 + offset(last(dose))", "immortal-time"),
        ("survival", "Surv(last(t), end, w) ~ b0", "depends on the future"),
    ],
)
def test_last_is_doubted_in_a_rate_and_as_the_entry(case, outcome, message):
    with pytest.warns(jv.DataWarning, match=message):
        encode(CASES[case].model.replace(outcome=outcome), with_dose(cohort(case, 60)))


@pytest.fixture(scope="module")
def followed():
    """Yearly visits until the event or censoring, with ages too."""
    visits = cohort("survival", 300)
    return visits.assign(age=50 + visits["id"] * 7 % 30)


@pytest.mark.parametrize("change", ["t = 12 * t", "t = 365 * t", "t = t / 12", "end = 365 * end", "end = end + age"])
@pytest.mark.parametrize("until", [None, "end"])
def test_two_clocks_are_doubted(change, until, followed):
    with pytest.warns(jv.DataWarning, match="two clocks.*'t' runs from.*'end' from"):
        encode(HAZARD.replace(until=until), followed.eval(change))


def test_two_origins_are_named(followed):
    for change in ("t = t + age", "t = t + 1995"):
        with pytest.raises(jv.InputError, match=r"ends before the first visit. 't' runs from.*'end' from"):
            encode(HAZARD, followed.eval(change))
    with pytest.warns(jv.DataWarning, match="two clocks"):
        encode(HAZARD.replace(outcome="Surv(age, end, w) ~ b0"), followed.eval("end = end + age"))
    with pytest.warns(jv.DataWarning, match="time=False says"):
        encode(HAZARD.replace(time=False), followed)


def test_one_clock_passes(followed):
    """Visits that go on after the event, precede follow-up, or fill only its first months."""
    every = followed.drop_duplicates("id").drop(columns="t").merge(pd.DataFrame({"t": range(6)}), how="cross")
    every["y"] += np.random.default_rng(0).normal(size=len(every))
    late = every.eval("w == 1 and t > end").sum()
    assert encode(HAZARD, every)[1].tables.left_out == {"after the event": late}
    for model, visits in [
        (HAZARD, every.eval("t = t - 5")),
        (HAZARD, every.eval("t = t / 7").query("t <= end")),
        (HAZARD.replace(time=False), every),
        (HAZARD.replace(outcome="Surv(entry, end, w) ~ b0"), every.assign(entry=6, end=every["end"] + 6)),
        (HAZARD.replace(outcome="Surv(age, end, w) ~ b0"), followed.eval("t = t + age\nend = end + age")),
    ]:
        assert encode(model, visits)[1].counts.sum() == len(visits)
