"""Survival outcomes."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import by_ml, encode, new_subjects, posterior_of, quick
from scipy import optimize

import jvtorch as jv
from jvtorch.analysis.prediction.validation import _at_landmark, _followed_to
from jvtorch.examples import CASES, cohort, design
from jvtorch.inference.mode import find_modes
from jvtorch.outcomes.observations import Observations
from jvtorch.outcomes.survival.kaplan_meier import follow_up_ends, kaplan_meier

MODEL, VALUES = CASES["delayed_entry"]


@pytest.fixture(scope="module")
def fit():
    model = MODEL.replace(time="t")
    return by_ml(model, model.simulate(design(800), VALUES, seed=3))


def test_without_latent_terms_it_is_the_truncated_weibull():
    visits, marker = (
        cohort("delayed_entry", 400),
        MODEL.replace(outcome=None, family="binary", baseline="spline", random_variance=False),
    )
    entry, time, event, z = visits.groupby("id").first()[["entry", "end", "w", "z"]].to_numpy().T

    def loss(values):
        linear, shape = values[0] * z + values[1], values[2]
        return -(
            event * (linear + np.log(shape * time ** (shape - 1))) - np.exp(linear) * (time**shape - entry**shape)
        ).sum()

    best = optimize.minimize(loss, [0, -2, 1], method="Nelder-Mead", options={"xatol": 1e-7, "fatol": 1e-9})
    fit = by_ml(marker.replace(outcome="Surv(entry, end, w) ~ z", baseline="weibull"), visits)
    np.testing.assert_allclose(fit.summary()["mean"].iloc[-3:], best.x, atol=1e-3)
    assert fit.log_likelihood - by_ml(marker, visits).log_likelihood == pytest.approx(-best.fun, abs=1e-3)
    assert fit.comparators().loc[("least squares", "outcome[z]"), "estimate"] == pytest.approx(best.x[0], abs=0.02)
    assert fit.effects().loc["z", "scale"] == "hazard ratio"


def test_delayed_entry_recovers_the_population_and_not_its_survivors():
    values = VALUES | {"outcome[b0]": 1.0, "baseline[Intercept]": -6.0}
    visits = MODEL.simulate(design(3000), values, seed=0)
    assert visits.loc[visits["t"] == 0, "y"].mean() < 3.8
    table = by_ml(MODEL, visits).summary()
    assert ((table["mean"] - pd.Series(values)).abs() < 3 * table["sd"]).all()


def test_survival_curves_equal_importance_sampling(fit):
    patient = pd.DataFrame({"id": "new", "t": [0, 1, 3], "y": [5.0, 3.5, 4.6], "z": 1})
    draws = fit.draws.sample(200_000, replace=True, random_state=0)
    (b0, _, u), weights = new_subjects(draws, patient)
    rate = np.exp(
        draws.eval("`baseline[Intercept]` + `outcome[z]`")
        + draws["outcome[b0]"] * b0
        + draws["outcome[log_variance]"] * u
    )

    def survival(since, by):
        return np.divide(*((weights * np.exp(-rate * time ** draws["baseline[shape]"])).sum() for time in (by, since)))

    curve = fit.predict(patient, times=[2, 4, 8])
    np.testing.assert_allclose(curve["survival"], [1, survival(3, 4), survival(3, 8)], atol=0.006)
    assert curve["since"].eq(3).all()
    assert fit.predict(patient, horizon=2)["risk"].item() == pytest.approx(1 - survival(3, 5), abs=0.006)
    assert fit.predict(patient, times=[4], horizon=2)["risk"].item() == pytest.approx(1 - survival(4, 6), abs=0.006)
    assert fit.predict(patient.assign(entry=4), times=[6])["survival"].item() == pytest.approx(
        survival(4, 6), abs=0.006
    )
    history = fit.predict(patient, times="visits", horizon=2)
    assert history["risk"].iloc[1] == pytest.approx(fit.predict(patient.head(2), horizon=2)["risk"].item())
    pd.testing.assert_frame_equal(fit.predict(patient.assign(end=3.5, w=1)), fit.predict(patient))
    assert jv.plots.survival(fit, patient).axes[0].get_ylabel() == "chance of no w = 1 yet"


def test_checks_pass_on_a_true_model_and_catch_crossing_hazards_and_a_wrong_baseline(fit):
    table = fit.check()
    assert table["passed"].all()
    assert table.index.str.startswith("Kaplan-Meier").sum() == 8
    visits, simple = design(800), MODEL.replace(random_variance=False, outcome="Surv(end, w) ~ b0 + z")
    own = np.random.default_rng(0).exponential(size=800)[visits["id"]]
    visits = visits.assign(y=np.random.default_rng(1).normal(size=len(visits)) + np.sin(visits["id"]), w=1)
    crossing = by_ml(simple.replace(random="1"), visits.assign(end=own ** np.where(visits["z"] > 0, 0.4, 1.5)))
    assert not crossing.check().loc["proportional hazards: z", "passed"]
    bathtub = visits.assign(end=np.where(own < 0.5, own, 4 + own))
    weibull, spline = (by_ml(simple.replace(random="1", baseline=each), bathtub) for each in ("weibull", "spline"))
    assert not weibull.check().filter(like="Kaplan-Meier", axis=0)["passed"].all()
    assert spline.aic < weibull.aic - 100


def test_the_answer_changes_only_by_the_units_of_time(hurried):
    model, visits = CASES["survival"].model, cohort("survival", 150)
    days = visits.assign(t=365 * visits["t"], end=365 * visits["end"])
    first, second = (quick(model, each).effects()["ratio"] for each in (visits, days))
    np.testing.assert_allclose(first, second, rtol=0.01)


def test_visits_after_the_event_and_empty_follow_ups_are_left_out_and_counted(hurried):
    visits = cohort("delayed_entry", 60)
    visits.loc[visits["id"] == 3, "end"] = visits["entry"]
    visits.loc[visits["id"] == 4, "w"] = np.nan
    late = (visits["w"] == 1) & (visits["t"] > visits["end"]) & (visits["id"] != 3)
    model = MODEL.replace(time="t", outcome="Surv(entry, end, w) ~ b0")
    fit = quick(model, visits)
    data = fit.result.data
    assert data.visits_left_out == {
        "of subjects whose follow-up ends by entry": (visits["id"] == 3).sum(),
        "after the event": late.sum(),
    }
    assert (data.subjects, data.with_outcome) == (59, 58)
    assert "1 whose follow-up ends by entry" in str(fit)
    assert fit.draws.equals(quick(model, visits[~late & (visits["id"] != 3)]).draws)
    assert encode(MODEL, visits)[1].tables.left_out.keys() == {"of subjects whose follow-up ends by entry"}


@pytest.mark.parametrize(
    ("outcome", "change", "message"),
    [
        (
            "Surv(end, w)",
            {"w": lambda visits: visits["id"] % 3},
            r"codes 0, 1, 2.*competing events.*Surv\(..., w == 1\)",
        ),
        ("Surv(w, end)", {}, "has the codes"),
        ("Surv(end, w)", {"w": 0}, "two classes"),
        ("Surv(end, w)", {"end": lambda visits: visits["end"] - 6}, "count from zero"),
        ("Surv(end, w)", {"end": pd.Timestamp("2020-01-01")}, "holds dates"),
        ("Surv(end, w)", {"end": lambda visits: visits["t"]}, "one value per subject.*start and stop rows"),
        ("Surv(end, w)", {"end": lambda visits: np.where(visits["id"] % 2, "long", "short")}, "should hold numbers"),
        ("Surv(end)", {}, r"Write Surv\(time, event\)"),
        ("Surv(end, event=w)", {}, r"Write Surv\(time, event\)"),
        ("Surv(open('x'), w)", {}, "'open'"),
    ],
)
def test_a_survival_outcome_without_meaning_is_refused(outcome, change, message):
    with pytest.raises(jv.InputError, match=message):
        by_ml(MODEL.replace(outcome=f"{outcome} ~ b0"), cohort("delayed_entry", 30).assign(**change))


def test_events_may_be_a_condition_words_or_everyones():
    visits = cohort("delayed_entry", 30)
    expected = encode(MODEL, visits)[1]
    cause = visits["w"].where(visits["w"] == 1, 2 * (visits["id"] % 2))
    codings = {"w == 1": cause, "w == 'stroke'": cause.map({0: "alive", 1: "stroke", 2: "dead"}), "w": visits["w"] + 1}
    for event, column in codings.items():
        found = encode(MODEL.replace(outcome=f"Surv(entry, end * 1, {event}) ~ b0"), visits.assign(w=column))[1]
        assert found.outcome.equal(expected.outcome)
        assert all(map(torch.equal, found.observations, expected.observations, strict=True))
    assert encode(MODEL, visits.assign(w=True))[1].outcome.eq(1).all()


def test_kaplan_meier_equals_statsmodels_and_censoring_is_redrawn_faithfully():
    random = np.random.default_rng(0)
    entry, lives, ends = random.uniform(0, 1, 4000), random.exponential(2, 4000), random.uniform(1, 4, 4000)
    time, event = entry + np.minimum(lives, ends), (lives < ends).astype(float)
    # By hand: three are at risk at 2, since one enters only then, and two at 3.
    steps, survival = kaplan_meier(np.array([0, 0, 1, 2.0]), np.array([2, 2, 3, 4.0]), np.array([1, 0, 1, 0]))
    np.testing.assert_allclose([*steps, *survival], [2, 3, 1, 2 / 3, 1 / 3])
    drawn = follow_up_ends(Observations.of(event, 0, entry, time).arrays(), random)
    assert (drawn >= time).all()
    np.testing.assert_allclose(np.quantile(drawn - entry, [0.1, 0.5, 0.9]), [1.3, 2.5, 3.7], atol=0.08)


def test_accuracy_under_censoring_equals_that_without():
    random, size = np.random.default_rng(0), 30_000
    score = random.normal(size=size)
    lives, ends = random.exponential(size=size) * np.exp(1 - score), random.uniform(0, 6, size)
    visits = pd.DataFrame({"id": np.arange(size), "y": score, "end": np.minimum(lives, ends), "w": lives < ends})
    model = jv.JointModel("id", "y ~ 1", outcome="Surv(end, w) ~ b0", time=False)
    frame = _at_landmark(*encode(model, visits), pd.DataFrame({"outcome": visits["w"]}), 0.5, 3)[1]
    kept = frame.index
    risk = 1 - np.exp(-3 * np.exp(score - 1))
    found = jv.accuracy(frame.assign(risk=risk[kept]))
    whole = jv.accuracy(pd.DataFrame({"outcome": lives <= 3.5, "risk": risk})[lives > 0.5])
    assert ((found["estimate"] - whole["estimate"]).abs() < 2.5 * found["se"]).all()
    naive = jv.accuracy(frame.assign(risk=risk[kept]).query("weight > 0").drop(columns="weight"))
    assert abs(naive.loc["calibration intercept", "estimate"]) > 0.2


def test_cross_validation_sees_no_visit_after_the_landmark():
    model, visits = CASES["survival"].model.replace(baseline="weibull"), cohort("survival", 300)
    held_out = model.cross_validate(
        visits, folds=2, landmark=2, horizon=3, method="ml", predictions=True, seed=1, progress=False
    )
    assert set(held_out.index) == set(visits.loc[visits["end"] > 2, "id"])
    assert 0.55 < jv.accuracy(held_out).loc["AUC", "estimate"] < 0.8
    assert _followed_to(*encode(model, visits), np.full(300, 2.0)).tables.visits["t"].max() == 2


def test_a_skewed_marker_is_not_explained_by_events_before_anyone_entered(shared):
    model = jv.JointModel(
        "ID", "MMSE ~ age", random="age", time="age", outcome="Surv(age_init, agedem, dem) ~ level + b1 + variance"
    )
    blueprint, posterior, start = posterior_of(model, jv.read(shared / "data/paquid.csv"))
    for mode in find_modes(posterior, start):
        values = blueprint.joint.report(blueprint.joint.constrain(mode.approximation.centre[None])[0])[0]
        assert values[blueprint.names.index("baseline[shape1]")] > 10
