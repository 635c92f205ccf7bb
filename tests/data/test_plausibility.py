"""Data that cannot be right are refused, those that look wrong are named, and honest ones pass."""

import numpy as np
import pandas as pd
import pytest
from helpers import by_ml, encode, quick

import jvtorch as jv

pytestmark = pytest.mark.filterwarnings("error::jvtorch.errors.DataWarning")
TIMED, UNTIMED = jv.JointModel("id", "y ~ t", time="t"), jv.JointModel("id", "y ~ 1")


def pressures(noise=lambda random, size: random.normal(size=size), seed=0):
    """300 subjects with six visits. Row 6 * id + t."""
    random, ids = np.random.default_rng(seed), np.repeat(np.arange(300), 6)
    level, sd, age = random.normal(130, 15, 300), random.lognormal(2, 0.3, 300), random.integers(45, 80, 300)
    marker = level[ids] + sd[ids] * noise(random, 1800)
    return pd.DataFrame({"id": ids, "t": np.tile(np.arange(6), 300), "y": marker, "age": age[ids], "w": ids % 2})


@pytest.mark.parametrize("model", [TIMED, UNTIMED], ids=["timed", "untimed"])
@pytest.mark.parametrize("digits", [0, 9])
def test_repeated_rows(model, digits):
    visits = pressures().round(digits)
    with pytest.raises(jv.InputError, match="Every visit is repeated"):
        encode(model, pd.concat([visits, visits]).assign(line=range(3600)))
    with pytest.warns(jv.DataWarning, match=r"2 of the 1,802 visits repeat.*rows 7, 100 \(subjects 1, 16\)") as seen:
        encode(model, pd.concat([visits, visits.loc[[7, 100]]]))
    assert seen[0].filename.endswith("helpers.py")
    with pytest.warns(jv.DataWarning, match="visits repeat"):
        encode(model, pd.concat([visits, visits.head(600)])[["id", "y", *["t"] * (model is TIMED)]])


def test_a_repeated_row_shows_in_a_precise_marker_alone():
    visits = pressures()[["id", "y"]]
    with pytest.warns(jv.DataWarning, match=r"row 7 \(subject 1\)"):
        encode(UNTIMED, pd.concat([visits, visits.loc[[7]]]))


@pytest.mark.parametrize("step", [1, 10])
def test_replicates_and_ties_by_chance_pass(step):
    visits = pd.concat([pressures()] * 2)
    visits["y"] = step * ((visits["y"] + np.random.default_rng(1).normal(0, 4, 3600)) / step).round()
    for frame in (visits, visits.assign(reading=np.repeat([1, 2], 1800)), visits.assign(log_y=np.log(visits["y"]))):
        for model in (TIMED, UNTIMED):
            assert len(encode(model, frame)[1].marker) == 3600
    assert len(encode(UNTIMED, visits[["id", "y"]])[1].marker) == 3600


@pytest.mark.parametrize(
    ("model", "distinct", "change", "message"),
    [
        (TIMED, 150, lambda d: d, "unrelated to those under another"),
        (UNTIMED, 150, lambda d: d.sample(frac=1, random_state=0), "under one 'place'"),
        (TIMED, 150, lambda d: d.rename(columns={"place": "Site"}), "two values of 'Site'"),
        (UNTIMED, 150, lambda d: d.drop(columns="place"), "separate blocks"),
        (TIMED, 150, lambda d: d.drop(columns="place").sample(frac=1, random_state=0), "at the same 't'"),
        (TIMED, 298, lambda d: d, r"two values of 'place' at one time \(subjects 0, 1\)"),
        (TIMED, 290, lambda d: d.drop(columns="place"), "two markers far apart"),
    ],
)
def test_ids_reused_across_sites(model, distinct, change, message):
    visits = pressures()[["id", "t", "y"]]
    with pytest.warns(jv.DataWarning, match=f"more than one person.*{message}"):
        encode(model, change(visits.assign(id=visits["id"] % distinct, place=visits["id"] // 150)))


def test_reused_ids_are_named_where_the_outcome_differs_and_a_move_is_no_reuse():
    visits = pressures()
    with pytest.raises(jv.InputError, match="different people share an id"):
        encode(TIMED.replace(outcome="w ~ b0"), visits.assign(id=visits["id"] % 149))
    moved = visits.assign(site=visits["t"] > 2, high=visits["y"] > 140).sort_values("t")
    assert len(encode(TIMED, moved)[1].ids) == 300


@pytest.mark.parametrize(
    ("value", "kind"),
    [(-99, "code"), (999, "code"), (-1, "code"), (0, "code"), (1310, "typing error"), (13.1, "typing error")],
)
def test_codes_and_typos_in_the_marker_are_named(value, kind):
    visits = pressures().round()
    visits.loc[[7, 100], "y"] = value
    with pytest.warns(jv.DataWarning, match=rf"'y' has {value} in 2 .*{kind}.*rows 7, 100 \(subjects 1, 16\)"):
        encode(TIMED, visits)


@pytest.mark.parametrize(("name", "value"), [("age", 999), ("age", -9), ("age", 650), ("male", 9), ("t", -99)])
def test_codes_in_covariates_and_times_are_named(name, value):
    visits = pressures().assign(male=lambda d: d["id"] // 150)
    visits.loc[visits["id"].isin([3, 9]), name] = value
    with pytest.warns(jv.DataWarning, match=f"'{name}' has {value} .*subjects 3, 9"):
        encode(TIMED.replace(outcome="w ~ b0 + age + male"), visits)


@pytest.mark.parametrize("seed", range(3))
def test_heavy_tails_and_skew_pass(seed):
    heavy = pressures(lambda random, size: random.standard_t(3, size), seed)
    skewed = pressures(seed=seed).eval("y = exp((y - 130) / 12)")
    for visits in (heavy.eval("y = y - 130"), skewed, skewed.assign(y=(10 * skewed["y"]).round())):
        assert len(encode(TIMED, visits)[1].marker) == 1800


@pytest.mark.parametrize(
    ("name", "subject", "marker", "time", "outcome"),
    [
        ("pbc", "id", "bili", "year", "Surv(years, status == 2) ~ age50"),
        ("paquid", "ID", "MMSE", "age", "Surv(age_init, agedem, dem) ~ CEP"),
        ("aids", "patient", "CD4", "obstime", "Surv(Time, death) ~ drug"),
        ("heart_valve", "num", "grad", "time", "Surv(fuyrs, status) ~ age"),
        ("posmood", "id", "posmood", None, None),
    ],
)
def test_real_data_pass(name, subject, marker, time, outcome, shared):
    visits = pd.read_csv(shared / "data" / f"{name}.csv")
    cohort = encode(jv.JointModel(subject, f"{marker} ~ 1", time=time, outcome=outcome), visits)[1]
    assert len(cohort.marker) + sum(cohort.tables.left_out.values()) == len(visits)


@pytest.mark.parametrize("method", ["hmc", "svi", "ml"])
def test_a_variance_that_no_subject_shows_is_refused(method):
    visits = pressures()
    with pytest.raises(jv.InputError, match="Every subject has one visit"):
        quick(UNTIMED, visits.query("t == 0"), method=method)
    with pytest.raises(jv.InputError, match="random='t' fits exactly"):
        quick(TIMED.replace(random="t"), visits.query("t < 2"), method=method)


def test_one_visit_each_still_gives_a_regression():
    visits = pressures().query("t == 0")
    fit = by_ml(UNTIMED.replace(random="0", random_variance=False), visits)
    assert fit.summary().loc["mean[Intercept]", "mean"] == pytest.approx(visits["y"].mean(), abs=1e-3)
