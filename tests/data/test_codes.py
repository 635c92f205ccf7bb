"""Codes, value labels, events and dates: what a stored value stands for."""

import datetime

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from helpers import MODEL, encode

import jvtorch as jv
from jvtorch.cli.config import read_config, read_data
from jvtorch.values import columns

pytestmark = pytest.mark.filterwarnings("error::jvtorch.errors.DataWarning")
AGES = list(range(45, 80))
SURVIVAL = MODEL.replace(outcome="Surv(age, w) ~ level", time=False)


@pytest.fixture(params=["dta", "sav"])
def labelled(request, tmp_path):
    """Write a table with value labels, and read it back."""

    def through_a_file(table, labels, /, **options):
        path = tmp_path / f"a.{request.param}"
        getattr(pyreadstat, f"write_{request.param}")(pd.DataFrame(table), path, variable_value_labels=labels)
        return jv.read(path, **options)

    return through_a_file


@pytest.mark.parametrize(("code", "text"), [(-9, "refused"), (999, "weiß nicht"), (0, "nicht gemessen")])
def test_one_labelled_code_leaves_a_column_numeric(code, text, labelled):
    table, labels = {"age": [*AGES, code], "other": 1}, {"age": {code: text}}
    with pytest.warns(jv.DataWarning, match=f"'age' has {code} .'{text}'.*`missing`"):
        assert labelled(table, labels)["age"].tolist() == [*AGES, code]
    for options in ({"missing": [code]}, {"missing": {"age": [code]}}, {"missing": [text], "labels": False}):
        np.testing.assert_array_equal(labelled(table, labels, **options)["age"], [*AGES, np.nan])


def test_a_scale_with_labelled_ends_is_numeric(labelled):
    assert labelled({"pain": range(10)}, {"pain": {0: "none", 9: "worst"}})["pain"].tolist() == list(range(10))


def test_what_the_file_declares_missing_is_missing(tmp_path):
    table = pd.DataFrame({"id": range(5), "age": [50, 60, -9, 997, 999], "smokes": [1, 2, 9, 1, 1], "s": [*"abXab"]})
    labels = {"age": {-9: "refused", 999: "lost"}, "smokes": {1: "yes", 2: "no", 9: "refused"}}
    declared = {"age": [{"lo": 990, "hi": 999}, -9], "smokes": [9], "s": ["X"]}
    pyreadstat.write_sav(table, tmp_path / "a.sav", variable_value_labels=labels, missing_ranges=declared)
    assert jv.read(tmp_path / "a.sav")["s"].isna().tolist() == [False, False, True, False, False]
    table = table.assign(age=[50, 60, "a", "z", "z"], smokes=[1, 2, "a", 1, 1])
    labels = {"age": {"a": "refused"}, "smokes": {1: "yes", 2: "no", "a": "refused"}}
    declared = {"age": ["a", "z"], "smokes": ["a"]}
    pyreadstat.write_dta(table, tmp_path / "a.dta", variable_value_labels=labels, missing_user_values=declared)
    for name in ("a.sav", "a.dta"):
        found = jv.read(tmp_path / name)
        np.testing.assert_array_equal(found["age"], [50, 60, np.nan, np.nan, np.nan])
        assert list(found["smokes"].cat.categories) == ["yes", "no"]
        assert found["smokes"].cat.codes.tolist() == [0, 1, -1, 0, 0]


def test_a_code_in_single_precision(tmp_path):
    pd.DataFrame({"bmi": np.float32([20.5, 31, 99.9])}).to_stata(tmp_path / "a.dta")
    assert jv.read(tmp_path / "a.dta", missing=[99.9])["bmi"].isna().tolist() == [False, False, True]


def test_levels_follow_their_codes(labelled):
    table, labels = {"smoking": [10, 2, 1, 3]}, {"smoking": {10: "current", 1: "never", 2: "former"}}
    found = labelled(table, labels)["smoking"]
    assert found.tolist() == ["current", "former", "never", "code 3"]
    assert list(found.cat.categories) == ["never", "former", "code 3", "current"]
    assert labelled(table, labels, labels=False)["smoking"].tolist() == table["smoking"]


def test_codes_that_share_a_label(labelled):
    with pytest.warns(jv.DataWarning, match="several for 'other'"):
        found = labelled({"work": [1, 2, 3]}, {"work": {1: "paid", 2: "other", 3: "other"}})
    assert found["work"].tolist() == ["paid", "other", "other"]


def test_an_ordinal_outcome_follows_codes_that_are_a_scale(labelled, small):
    model, labels = MODEL.replace(family="ordinal"), {"w": {1: "poor", 2: "fair", 3: "good", 9: "cannot say"}}
    assert encode(model, labelled(small.assign(w=small["id"] % 3 + 1), labels))[0].outcome_levels == (
        "poor",
        "fair",
        "good",
    )
    with pytest.raises(jv.InputError, match="Give the order"):
        encode(model, labelled(small.assign(w=(small["id"] % 4).replace(0, 9)), labels))


@pytest.mark.parametrize("model", [MODEL, SURVIVAL], ids=["binary", "survival"])
@pytest.mark.parametrize(
    ("event", "other", "labels", "is_clear"),
    [
        (1, 2, {1: "Stroke", 2: "No stroke"}, False),
        (1, 2, {1: "Relapse", 2: "Remission"}, False),
        (1, 2, {1: "Stroke"}, False),
        (0, 1, {0: "Dead", 1: "Alive"}, False),
        (1, 2, {1: "Yes", 2: "No"}, True),
        (1, 0, {0: "No stroke", 1: "Stroke"}, True),
        (1, 0, {1: "Stroke"}, True),
    ],
)
def test_a_labelled_event_is_right_or_asked_for(event, other, labels, is_clear, model, labelled, small):
    visits = labelled(small.assign(w=np.where(small["w"], event, other)), {"w": labels})
    if not is_clear:
        with pytest.raises(jv.InputError, match="Say which is not the event"):
            encode(model, visits)
        model = model.replace(reference={"w": labels.get(other, f"code {other}")})
    assert encode(model, visits)[1].outcome.tolist() == small.groupby("id")["w"].first().tolist()


@pytest.mark.parametrize("levels", [["Stroke", "No stroke"], ["Case", "Referent"], ["MI", "event_free"]])
def test_an_order_that_reads_backwards_is_not_trusted(levels, small):
    with pytest.raises(jv.InputError, match="Say which is not the event"):
        encode(MODEL, small.assign(w=pd.Categorical.from_codes(small["w"], levels, ordered=True)))


def test_number_labels_rank_by_size(small):
    dose = (small["id"] % 3).map({0: "2", 1: "10", 2: "30"})
    assert encode(MODEL, small.assign(sex=dose.astype("category")))[0].fixed.levels["sex"] == ["2", "10", "30"]
    chosen = pd.Categorical(dose, ["30", "2", "10"])
    assert encode(MODEL, small.assign(sex=chosen))[0].fixed.levels["sex"] == ["30", "2", "10"]
    for outcome in (dose.astype("category"), chosen):
        assert encode(MODEL.replace(family="ordinal"), small.assign(w=outcome))[1].outcome.tolist() == [0, 1, 2] * 20
    assert encode(MODEL, small.assign(w=dose.replace("30", "2").astype("category")))[0].outcome_levels == ("2", "10")


def test_one_level_in_two_spellings():
    columns.warn_of_spellings(columns.tidy(pd.Series(["AA", "Aa", "aa"])))
    with pytest.warns(jv.DataWarning, match=r"'sex' has both 'Male\.' and 'male'"):
        columns.warn_of_spellings(columns.tidy(pd.Series(["male", "female", "Male."], name="sex")))


def coded(name):
    """120 subjects, of whom the first has no answer for `smoking`."""
    return pd.DataFrame({"smoking": [99] + [1] * 119, name: range(120)})


@pytest.mark.parametrize("ending", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("id", {"missing": [99]}),
        ("PatientID", {"missing": ["99"]}),
        ("nr", {"missing": [99], "subject": "nr"}),
        ("nr", {"missing": {"smoking": [99]}}),
    ],
)
def test_a_missing_code_spares_the_subject_of_that_number(name, options, ending, tmp_path):
    getattr(coded(name), f"to_{ending}")(tmp_path / f"a.{ending}", index=False)
    found = jv.read(tmp_path / f"a.{ending}", **options)
    assert found[name].tolist() == list(range(120))
    assert found["smoking"].isna().tolist() == [True] + [False] * 119


def test_a_first_column_that_counts_is_the_id(tmp_path):
    coded("nr")[["nr", "smoking"]].to_csv(tmp_path / "a.csv", index=False)
    assert jv.read(tmp_path / "a.csv", missing=[99]).isna().sum().to_dict() == {"nr": 0, "smoking": 1}


def test_a_config_knows_its_ids(tmp_path):
    coded("nr").to_csv(tmp_path / "a.csv", index=False)
    for subjects in ('"a.csv"', '{ path = "a.csv", missing = [99] }'):
        (tmp_path / "a.toml").write_text(
            f'[data]\npath = "a.csv"\nsubjects = {subjects}\nmissing = [99]\n[model]\nsubject = "nr"\n'
        )
        for table in read_data(read_config(tmp_path / "a.toml", ("data", "model"))["data"], tmp_path, None):
            assert table.isna().sum().to_dict() == {"smoking": 1, "nr": 0}


def test_a_missing_code_among_true_values_gives_a_warning(tmp_path):
    coded("lipid").to_csv(tmp_path / "a.csv", index=False)
    with pytest.warns(jv.DataWarning, match="'lipid' has 99 among values from 0 to 119"):
        jv.read(tmp_path / "a.csv", missing=[99])


@pytest.mark.parametrize(
    "form",
    [
        *("%Y/%m/%d", "%Y.%m.%d", "%d%b%Y", "%d %B %Y", "%d-%b-%Y", "%B %d, %Y", "%A, %d %B %Y", "%Y-%b-%d"),
        *("%d%b%Y:%H:%M:%S", "%Y/%m/%d %H:%M", "%b %d %Y %I:%M %p", "%Y-%m-%d %I:%M %p", "%Y/%m/%d %H:%M:%S+00:00"),
    ],
)
def test_dates_that_read_one_way(form):
    moments = [datetime.datetime(2020, 1, 2, 0, 30), datetime.datetime(2024, 12, 30, 18, 0)]
    text = pd.Series([moments[0].strftime(form), moments[1].strftime(form).upper(), None])
    fractions = np.array([0.5, 18, 0]) / 24 * ("%M" in form)
    np.testing.assert_allclose(columns.tidy(text), np.array([18263, 20087, np.nan]) + fractions, rtol=1e-12)
    assert columns.holds_dates(text)


@pytest.mark.parametrize("text", ["01/02/2020", "01Jan20", "1 January 20", "30 Dezember 2024", "31 February 2020"])
def test_other_dates_are_neither_guessed_nor_levels(text, small):
    with pytest.raises(jv.InputError, match=f"'age' should hold numbers, but has '{text}'"):
        encode(MODEL, small.assign(age=np.where(small["id"] % 2, text, "2020/01/01")))
