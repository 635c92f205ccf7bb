"""Frames and formulas as users hold and write them."""

import datetime

import numpy as np
import pandas as pd
import pytest
from helpers import MODEL, assert_same_cohort, encode, posterior_of, quick

import jvtorch as jv
from jvtorch.fitting.result import DataUsed

SAME_DATA = {
    "shuffled": lambda d: d.sample(frac=1, random_state=0),
    "a repeated index": lambda d: d.set_axis([0] * len(d)),
    "ids in the index": lambda d: d.set_index(["id", "t"]),
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda d: d.astype(object),
    "text": lambda d: d.astype(str),
    "categoricals": lambda d: d.assign(
        id=d["id"].astype("category"), sex=pd.Categorical(d["sex"], ["female", "x", "male"])
    ),
    "a boolean outcome": lambda d: d.assign(w=d["w"] == 1),
    "a nullable boolean outcome": lambda d: d.assign(w=(d["w"] == 1).astype("boolean")),
    "yes and no": lambda d: d.assign(w=d["w"].map({0: "No", 1: "Yes"})),
    "yes in mixed case": lambda d: d.assign(w=np.where(d["w"] == 0, "no", np.where(d["id"] % 2, "YES", "yes"))),
    "one and two": lambda d: d.assign(w=d["w"] + 1),
    "an ordered outcome": lambda d: d.assign(w=pd.Categorical.from_codes(d["w"], ["well", "ill"], ordered=True)),
    "an outcome on one row": lambda d: d.assign(w=d["w"].where(d["t"] == 4)),
    "padded levels": lambda d: d.assign(sex=d["sex"] + np.where(d["t"] == 1, " ", "")),
    "text ids with zeros": lambda d: d.assign(id=d["id"].map("{:04d}".format)),
    "blank rows": lambda d: d.reindex(range(-3, len(d))),
    "dates": lambda d: d.assign(t=pd.to_datetime(d["t"], unit="D")),
    "dates in a time zone": lambda d: d.assign(
        t=pd.to_datetime(d["t"], unit="D", utc=True).dt.tz_convert("Asia/Tokyo")
    ),
    "arrow dates": lambda d: d.assign(t=pd.to_datetime(d["t"], unit="D").astype("date32[pyarrow]")),
    "dates as text": lambda d: d.assign(t=pd.to_datetime(d["t"], unit="D").astype(str)),
    "date objects": lambda d: d.assign(t=pd.to_datetime(d["t"], unit="D").dt.date),
    "durations": lambda d: d.assign(t=pd.to_timedelta(d["t"], unit="D")),
}


@pytest.mark.parametrize("form", SAME_DATA)
def test_the_same_data_in_another_form(form, small):
    given = SAME_DATA[form](small)
    untouched = given.copy()
    assert_same_cohort(encode(MODEL, given)[1], encode(MODEL, small)[1])
    pd.testing.assert_frame_equal(given, untouched)


def test_awkward_names(small):
    visits = small.rename(
        columns={"y": "log.grad", "t": "années", "sex": "sex at birth", "age": "scale", "id": "the id"}
    )
    model = jv.JointModel(
        "the id", "I(log.grad) ~ années + C(`sex at birth`)", random="années", outcome="w ~ scale(scale) + sd"
    )
    names = posterior_of(model, visits)[0].names
    assert {"mean[années]", "mean[C(`sex at birth`)[T.male]]", "outcome[scale(scale)]"} <= set(names)


def test_ids_match_by_value_and_are_kept_as_given(small):
    people = small.groupby("id")[["w", "age", "sex"]].first().reset_index().sample(frac=1, random_state=0)
    visits, expected = small[["id", "t", "y"]], encode(MODEL, small)[1]
    for left, right in [
        (int, int),
        (int, float),
        (int, str),
        ("{:03d}".format, int),
        ("p{:02d}".format, "p{:02d}".format),
    ]:
        cohort = encode(MODEL, visits.assign(id=visits["id"].map(left)), people.assign(id=people["id"].map(right)))[1]
        assert_same_cohort(cohort, expected)
        assert list(cohort.ids) == [left(number) for number in range(60)]
    apart = encode(MODEL, small.assign(id=small["id"].map(lambda number: "007" if number == 8 else str(number))))[1]
    assert {"7", "007"} <= set(apart.ids)


def test_what_is_missing_is_counted_by_cause(small, hurried):
    small.loc[[0, 1, 2, 3, 4, 5, 6, 7, 8], "y"] = np.nan
    small.loc[[8, 20], "t"] = np.nan
    small.loc[small["id"] == 10, "w"] = np.nan
    small.loc[small["id"].isin([10, 11, 12]), "age"] = np.nan
    fit = quick(MODEL, pd.concat([small, small.tail(1).assign(id=np.nan)]))
    data = fit.result.data
    assert data.visits_left_out == {"missing id": 1, "missing y": 9, "missing t": 1}
    assert data.outcomes_left_out == {"missing w": 1, "missing age": 2}
    assert (data.subjects, data.visits, data.without_visits, data.with_outcome) == (60, 290, 1, 57)
    assert "9 missing y" in repr(fit)
    assert fit.subject_effects().notna().all().all()
    assert fit.predict(small)["risk"].isna().to_numpy().nonzero()[0].tolist() == [10, 11, 12]
    assert fit.loo()["elpd"].notna().all()


def test_until_and_picks(small):
    small["limit"] = np.where(small["id"] < 10, 2, np.nan)
    small["weight"] = (small["id"] + 100 * small["t"]).where(small["t"] > 0)
    model = MODEL.replace(time="t", until="limit", outcome="w ~ first(weight) + last(weight)")
    encoding, cohort = encode(model, small.sample(frac=1, random_state=0))
    assert cohort.counts.tolist() == [3] * 10 + [5] * 50
    assert cohort.covariates[[0, 59], 1:].tolist() == [[100, 200], [159, 459]]
    assert DataUsed.count(encoding, cohort, (0,)).visits_left_out == {"after limit": 20}
    dated = small.assign(t=pd.to_datetime(small["t"], unit="D"))
    for until, visits in [(1, small), ("1970-01-02", dated), (datetime.date(1970, 1, 2), dated)]:
        assert encode(MODEL.replace(time="t", until=until), visits)[1].counts.tolist() == [2] * 60
    with pytest.raises(jv.InputError, match="must both be dates"):
        encode(MODEL.replace(time="t", until=1), dated)


def test_reference_levels(small):
    small["w"] = small["w"].map({0: "control", 1: "case"})
    encoding, cohort = encode(MODEL.replace(reference={"sex": "male", "w": "control"}), small)
    assert "sex[T.female]" in encoding.fixed.names
    assert encoding.outcome_levels == ("control", "case")
    assert cohort.outcome.sum() == (small["w"] == "case").sum() / 5


def test_outcome_columns_are_named_as_formulaic_names_them(small):
    model = MODEL.replace(outcome="I(w > 0) ~ rcs(variance, knots=4) * sex + I(10 * b1):age + rcs(age)")
    names = [name[8:-1] for name in posterior_of(model, small)[0].names if name.startswith("outcome")]
    assert names == [
        *("Intercept", "variance", "variance'", "variance''", "sex[T.male]", "age", "age'"),
        *("variance:sex[T.male]", "variance':sex[T.male]", "variance'':sex[T.male]", "I(10 * b1):age"),
    ]


def change(column, row, value):
    return lambda d: d.assign(**{column: d[column].astype(object).where(d.index != row, value)})


BAD_DATA = {
    "fill it down": lambda d: d.assign(id=d["id"].where(d["t"] == 0)),
    "Unknown column 'age'. Did you mean 'Age'": lambda d: d.rename(columns={"age": "Age"}),
    r"'y' should hold numbers, but has '<5' \(subject 1\)": change("y", 7, "<5"),
    r"'t' should hold numbers, but has 'baseline' \(subject 2\)": change("t", 10, "baseline"),
    r"'age' should hold numbers, but has 'old' \(subject 0\)": lambda d: d.assign(
        age=d["age"].astype(object).where(d["id"] > 0, "old")
    ),
    "'age' should hold numbers.*decimal mark": lambda d: d.assign(
        age=(d["age"] + 0.5).astype(str).str.replace(".", ",")
    ),
    "'t' should hold numbers.*Write dates as": lambda d: d.assign(
        t=pd.to_datetime(d["t"], unit="D").dt.strftime("%d/%m/%Y")
    ),
    r"'y' has an infinite value: 'inf' \(subject 3\)": change("y", 15, np.inf),
    r"'w' must have one value per subject.*subject 4": change("w", 20, 7),
    r"'age' must have one value per subject.*first\(age\)": change("age", 20, 7),
    "needs two classes": lambda d: d.assign(w=1),
    "has 3 values": lambda d: d.assign(w=d["id"] % 3),
    "Say which is not the event": lambda d: d.assign(w=d["w"].map({0: "control", 1: "case"})),
    "age is a combination of Intercept": lambda d: d.assign(age=70),
    "'sex' is 'male' in every row": lambda d: d.assign(sex="male"),
    "same value at every visit": lambda d: d.assign(y=3),
    "does not vary within any subject": lambda d: d.assign(y=d["id"]),
    r"No visit can be used \(300 missing y\)": lambda d: d.assign(y=np.nan),
    "No visit can be used": lambda d: d.head(0),
    "have a column 'variance'": lambda d: d.assign(variance=1),
    "more than one column named 'y'": lambda d: pd.concat([d, d[["y"]]], axis=1),
    "must be a pandas DataFrame": lambda d: "visits.csv",
}


@pytest.mark.parametrize("message", BAD_DATA)
def test_bad_data_are_refused(message, small):
    with pytest.raises(jv.InputError, match=message):
        posterior_of(MODEL, BAD_DATA[message](small))


def test_bad_subject_tables_are_refused(small):
    people = small.groupby("id")[["w", "age"]].first().reset_index()
    for message, subjects in {
        "more than one row with id = 3": pd.concat([people, people.iloc[[3]]]),
        "No value of 'id'": people.assign(id="p" + people["id"].astype(str)),
        "'age' must have one value per subject": people.assign(age=people["age"] + 1),
    }.items():
        with pytest.raises(jv.InputError, match=message):
            encode(MODEL, small, subjects)


def test_a_latent_name_is_a_problem_only_where_it_is_used(small):
    assert encode(MODEL, small.assign(level=1, sd=2))[1].outcome.isfinite().all()


BAD_MODELS = [
    ({"marker": "y ~ t + t^2"}, r"Write I\(t \*\* 2\)"),
    ({"marker": "y ~ I(t^2)"}, r"Write \*\*"),
    ({"marker": "y ~ t + (1|id)"}, "write subject='id' and random='t'"),
    ({"marker": "t + sex"}, "needs a left side"),
    ({"marker": "y ~ t +* ("}, "Cannot read"),
    ({"marker": "y ~ ."}, "Name them"),
    ({"marker": "log(y - 4) ~ t"}, r"log\(y - 4\) is not a finite number.*subject"),
    ({"marker": "y ~ I(sex * 2)"}, "'sex' should hold numbers"),
    ({"marker": "y ~ I(sex == 'Male')"}, "'Male' is not a level"),
    ({"marker": "y ~ t + I(2 * t)"}, r"I\(2 \* t\) is a combination of t"),
    ({"marker": "y ~ lg(t)"}, "Did you mean 'log'"),
    ({"random": "y ~ t"}, "right side of a formula only"),
    ({"outcome": "w ~ b2"}, "give only b0, b1, level"),
    ({"outcome": "w ~ b0 + b1 + level"}, "level is a combination of Intercept, b0, b1"),
    ({"outcome": "w ~ log(b1)"}, "not a finite number"),
    ({"outcome": "w ~ I(sd / b1)"}, "not a finite number"),
    ({"outcome": "w ~ I(variance * age)"}, "by a colon"),
    ({"outcome": "w ~ scale(variance)"}, "Cannot use scale"),
    ({"outcome": "w ~ log(log_variance)"}, "not a finite number"),
    ({"outcome": "w ~ rcs(variance, knots=[100, 300, 500])"}, "all miss the values"),
    ({"outcome": "w ~ rcs(variance, knots=[1, 1, 2])"}, "increasing knots"),
    ({"outcome": "w ~ first(age)"}, "need the model's `time`"),
    ({"corelate": "all"}, "Did you mean 'correlate'"),
    ({"reference": {"sex": "Male"}}, "not among those of 'sex'"),
    ({"reference": {"sx": "male"}}, "Did you mean 'sex'"),
    ({"marker": "y ~ " + "*".join(f"x{index}" for index in range(40))}, "more than 500 terms"),
    ({"marker": "y ~ (a + b + c + d) ** 99"}, "more than 500 terms"),
    ({"marker": "y ~ t" + " + t" * 2000}, "limit is 4,000"),
    ({"marker": "y ~ bs(t, df=1000000)"}, "more than 50 columns"),
    ({"marker": "y ~ C(id):C(age)"}, "more than 500 columns"),
    ({"random": "C(age)"}, "limit is 12"),
    ({"marker": "y ~ I(t * 9 ** 9 ** 9 ** 9)"}, "Cannot evaluate"),
]


@pytest.mark.parametrize(("changes", "message"), BAD_MODELS, ids=[message for _, message in BAD_MODELS])
def test_bad_models_are_refused(changes, message, small):
    with pytest.raises(jv.InputError, match=message):
        posterior_of(MODEL.replace(**changes), small)


@pytest.mark.parametrize(
    "code",
    [
        "I(open('{path}', 'w').close())",
        "I(t.to_csv('{path}'))",
        "I((sex == '`') + open('{path}', 'w').close() + (sex == '`'))",
        'bs(t, extrapolation=\'"),open({path!r}, "w"),("\')',
        "np.savetxt('{path}', t)",
        "I([open('{path}', 'w') for each in t])",
        "I((lambda: open('{path}', 'w'))())",
        "bs(t, df=open('{path}', 'w'))",
        "C(t, open('{path}', 'w'))",
        "I(f\"{{open('{path}', 'w')}}\")",
    ],
)
def test_formulas_run_no_code(code, small, tmp_path):
    term = code.format(path=str(tmp_path / "made"))
    for changes in ({"marker": f"y ~ {term}"}, {"marker": f"{term} ~ t"}, {"random": term}, {"outcome": f"w ~ {term}"}):
        with pytest.raises(jv.InputError):
            encode(MODEL.replace(**changes), small)
    with pytest.raises(jv.InputError):
        encode(MODEL.replace(marker=f"y ~ `{term}`"), small)
    assert not (tmp_path / "made").exists()


def test_a_level_is_never_pasted_into_code(small):
    level = '" + str(1 / 0) + "'
    visits = small.assign(sex=small["sex"].replace("male", level))
    cohort = encode(MODEL.replace(marker=f"y ~ center(sex == '{level}')"), visits)[1]
    assert set(cohort.fixed[:, 1].tolist()) == {-0.5, 0.5}
