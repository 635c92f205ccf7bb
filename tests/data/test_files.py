import numpy as np
import pandas as pd
import pyreadstat
import pytest
from helpers import MODEL, assert_same_cohort, encode, quick

import jvtorch as jv


@pytest.fixture
def gappy(small):
    small.loc[[3, 77], "y"] = np.nan
    return small


def saved(text, encoding="utf-8"):
    return lambda table, path: path.write_bytes(text(table).encode(encoding))


def csv(table, **options):
    return table.to_csv(**{"index": False} | options)


def write_table(table, sep=" ", **options):
    """As R writes it: the header has no field above the row names."""
    named = table.rename(index=lambda row: str(row + 1))
    return named.to_csv(**{"sep": sep, "index_label": False, "quoting": 2, "na_rep": "NA"} | options)


WRITERS = {
    "r.txt": (saved(write_table), {}),
    "r without row names.txt": (saved(lambda d: write_table(d, index=False)), {}),
    "r without quotes.tsv": (saved(lambda d: write_table(d, "\t", quoting=0)), {}),
    "r with commas.csv": (saved(lambda d: write_table(d, ",")), {}),
    "r with semicolons.txt": (saved(lambda d: write_table(d, ";", decimal=",", quoting=1)), {"decimal": ","}),
    "a comma in a name.csv": (saved(lambda d: csv(d.assign(**{"kg, cm": 1}), sep=";")), {}),
    "a name on two lines.csv": (saved(lambda d: csv(d.assign(**{"a\nb": 1}).iloc[:, ::-1])), {}),
    "merged.xlsx": (lambda d, path: d.set_index(["id", "w", "sex", "t"]).to_excel(path, merge_cells=True), {}),
    "merged below a title.xlsx": (
        lambda d, path: d.set_index(["id", "t"]).to_excel(path, merge_cells=True, startrow=2),
        {"skip": 2, "sheet": 0},
    ),
    "plain.csv": (saved(csv), {}),
    "excel.csv": (saved(lambda d: csv(d, lineterminator="\r\n") + ",,,,,\r\n" * 3, "utf-8-sig"), {}),
    "old mac.csv": (saved(lambda d: csv(d, lineterminator="\r")), {}),
    "semicolons.csv": (saved(lambda d: csv(d, sep=";")), {}),
    "european.csv": (saved(lambda d: csv(d, sep=";", decimal=",")), {"decimal": ","}),
    "r.csv": (saved(lambda d: csv(d, index=True, quoting=2, na_rep="NA")), {}),
    "sas.CSV": (saved(lambda d: csv(d, na_rep=".")), {}),
    "codes.csv": (saved(lambda d: csv(d.fillna(-99))), {"missing": [-99]}),
    "blank lines.csv": (saved(lambda d: "\n" + csv(d).replace("\n", "\n\n", 9)), {}),
    "a line of spaces.csv": (saved(lambda d: csv(d).replace("\n9,", "\n   \n9,", 1)), {}),
    "minus signs.csv": (saved(lambda d: csv(d).replace("-", "−")), {}),
    "spaces.csv": (saved(lambda d: csv(d).replace(",", ", ")), {}),
    "title.csv": (saved(lambda d: "Cohort, wave 1\n\n" + csv(d)), {"skip": 2}),
    "unicode.txt": (saved(lambda d: csv(d, sep="\t"), "utf-16"), {"encoding": "utf-16"}),
    "a[1]*.tsv": (saved(lambda d: csv(d, sep="\t", na_rep="#N/A")), {}),
    "book.xlsx": (lambda d, path: d.to_excel(path, index=False), {}),
    "titled.xlsx": (lambda d, path: d.to_excel(path, index=False, startrow=2, startcol=1), {}),
    "table.parquet": (lambda d, path: d.set_index("id").to_parquet(path), {}),
    "stata.dta": (lambda d, path: d.to_stata(path, write_index=False, value_labels={"w": {0: "well", 1: "ill"}}), {}),
    "spss.sav": (
        lambda d, path: pyreadstat.write_sav(d, str(path), variable_value_labels={"w": {0: "no", 1: "yes"}}),
        {},
    ),
    "sas.xpt": (lambda d, path: pyreadstat.write_xport(d, str(path)), {}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_files_give_the_frames_result(name, gappy, tmp_path):
    write, options = WRITERS[name]
    write(gappy, tmp_path / name)
    assert_same_cohort(encode(MODEL, jv.read(tmp_path / name, **options))[1], encode(MODEL, gappy)[1])


REFUSED = {
    "give `skip`": (saved(lambda d: "My cohort\n" + csv(d)), {}),
    "a title stands above the header": (saved(lambda d: "My cohort,,,,,\n" + csv(d)), {}),
    "decimal=','": (saved(lambda d: csv(d, sep=";", decimal=",")), {}),
    "decimal mark is a comma": (saved(lambda d: csv(d, sep=";")), {"decimal": ","}),
    "Give its `encoding`": (saved(lambda d: csv(d.assign(town="Besançon")), "cp1252"), {}),
    "as many fields": (saved(lambda d: csv(d).replace("\n40,", "\n40,1,", 1)), {}),
    "one field more than its header": (
        saved(lambda d: csv(d, sep="\t").replace("\n", "\t\n").replace("\t\n", "\n", 1)),
        {},
    ),
    "Unknown column in `missing`: 'Y'": (saved(csv), {"missing": {"Y": [-99]}}),
    "has 'missing'.*`missing`": (saved(lambda d: csv(d, na_rep="missing")), {}),
    "summary line": (saved(lambda d: csv(d) + "Total,600,1130.2,,,\n"), {}),
    "is empty": (saved(lambda d: ""), {}),
    "Did you mean 'delimiter'": (saved(csv), {"delimeter": ";"}),
    "more than one column named 'y'": (saved(lambda d: csv(d.assign(x=1).rename(columns={"x": "y"}))), {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_unclear_files_get_a_message(message, gappy, tmp_path):
    write, options = REFUSED[message]
    write(gappy, tmp_path / "visits.csv")
    with pytest.raises(jv.InputError, match=message):
        encode(MODEL, jv.read(tmp_path / "visits.csv", **options))


def test_text_stays_text_where_numbers_would_lose_something(tmp_path):
    (tmp_path / "a.csv").write_text(
        "id,family,long,level,note\n007,1.1,12345678901234567890,None,#1\n7,1.10,12345678901234567891,NA,'a\n"
    )
    table = jv.read(tmp_path / "a.csv").fillna("?")
    assert table.to_numpy().tolist() == [
        ["007", "1.1", "12345678901234567890", "None", "#1"],
        ["7", "1.10", "12345678901234567891", "?", "'a"],
    ]


def test_a_workbook_with_two_sheets_needs_one_named(gappy, tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        gappy.head(2).to_excel(book, sheet_name="notes", index=False)
        gappy.to_excel(book, sheet_name="visits", index=False)
    with pytest.raises(jv.InputError, match="Choose one with `sheet`"):
        jv.read(tmp_path / "book.xlsx")
    assert len(jv.read(tmp_path / "book.xlsx", sheet="visits")) == 300


@pytest.mark.parametrize("ending", ["xlsx", "parquet", "dta", "sav", "sas7bdat"])
def test_a_broken_file_is_named(ending, tmp_path):
    (tmp_path / f"a.{ending}").write_text("id,y\n1,2\n")
    with pytest.raises(jv.InputError, match=rf"Cannot read .*a\.{ending}"):
        jv.read(tmp_path / f"a.{ending}")


def test_wide_tables(gappy):
    wide = gappy.pivot(index=["id", "w", "sex", "age"], columns="t", values="y").add_prefix("y")
    waves = [f"y{wave}" for wave in range(5)]
    long = jv.from_wide(wide, {"y": waves}, time="t", times=[0, 1, 2, 3, 4])
    assert_same_cohort(encode(MODEL, long)[1], encode(MODEL, gappy)[1])
    with pytest.raises(jv.InputError, match="one name per wave"):
        jv.from_wide(wide, {"y": waves}, times=[0, 1])


@pytest.mark.parametrize(("header", "asked"), [(int, int), (str, int), (int, str), (float, int)])
def test_a_wave_named_zero_is_kept(header, asked):
    wide = pd.DataFrame({"id": [7, 8], header(0): [1.0, 3.0], header(1): [2.0, 4.0], "late": ["a", "b"]})
    long = jv.from_wide(wide, {"y": [asked(0), asked(1)], "x": ["", "late"]})
    assert long.fillna("?").to_dict("list") == {
        "id": [7, 7, 8, 8],
        "wave": [0, 1, 0, 1],
        "y": [1, 2, 3, 4],
        "x": ["?", "a", "?", "b"],
    }


def test_levels_keep_their_order_over_waves():
    wide = pd.DataFrame({"a": pd.Categorical(["past"] * 2), "b": pd.Categorical(["past", "now"], ["past", "now"])})
    assert list(jv.from_wide(wide, {"smoking": ["a", "b"]})["smoking"].cat.categories) == ["past", "now"]


def test_quotes_and_spaces_within_text_from_r(tmp_path):
    (tmp_path / "a.txt").write_text('"id" "the note" "y"\n"3" 1 "a \\"b\\", c" 2.5\n"9" 1 NA 3\n')
    table = jv.read(tmp_path / "a.txt").fillna("?")
    assert table[["id", "the note", "y"]].to_numpy().tolist() == [[1, 'a "b", c', 2.5], [1, "?", 3]]


@pytest.mark.parametrize("delimiter", ";\t")
def test_a_point_that_may_separate_thousands(delimiter, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("id;cd4\n1;1.065\n1;966\n".replace(";", delimiter))
    with pytest.raises(jv.InputError, match=r"'cd4' has '1\.065' beside '966'"):
        jv.read(path)
    assert jv.read(path, decimal=",")["cd4"].tolist() == [1065, 966]
    assert jv.read(path, decimal=".")["cd4"].tolist() == [1.065, 966]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("cells", "options", "right"),
    [
        (["1.065,5", "966,25", "1.000.000"], {"decimal": ","}, [1065.5, 966.25, 1e6]),
        (["1,065.5", "966"], {"decimal": "."}, [1065.5, 966]),
        (["1 065", "2'000", "966"], {}, [1065, 2000, 966]),
        (["1.065", "0.966", "900"], {}, [1.065, 0.966, 900]),
    ],
)
def test_thousands_that_are_clear(cells, options, right, tmp_path):
    (tmp_path / "a.csv").write_text("id;y\n" + "".join(f"1;{cell}\n" for cell in cells))
    assert jv.read(tmp_path / "a.csv", **options)["y"].tolist() == right


def test_three_digits_after_every_point_give_a_warning(tmp_path):
    (tmp_path / "a.csv").write_text("id;grams\n1;3.250\n2;2.980\n")
    with pytest.warns(jv.DataWarning, match=r"'grams' has '3\.250'.*Give decimal"):
        jv.read(tmp_path / "a.csv")


REAL = {
    "aids": {
        "subject": "patient",
        "marker": "CD4 ~ obstime + drug",
        "random": "obstime",
        "outcome": "death ~ level + b1 + sd + prevOI",
    },
    "bp_preg": {"subject": "ID", "marker": "SBP ~ 1", "outcome": "I(`Final.Diagnosis.` == 'None') ~ level + sd + Age"},
    "epileptic": {
        "subject": "id",
        "marker": "dose ~ time * treat",
        "outcome": "with.status ~ level + log_variance + treat",
    },
    "heart_valve": {"subject": "num", "marker": "log.grad ~ time + hs", "outcome": "status ~ level + variance + age"},
    "mental": {
        "subject": "id",
        "marker": "Y ~ time * C(treat)",
        "random": "time",
        "outcome": "cens.ind ~ level + b1 + sd",
    },
    "orthodont": {
        "subject": "Subject",
        "marker": "distance ~ age",
        "outcome": "Sex ~ level + sd",
        "reference": {"Sex": "Female"},
    },
    "paquid": {
        "subject": "ID",
        "marker": "MMSE ~ age",
        "time": "age",
        "until": "agedem",
        "outcome": "dem ~ level + sd + first(CESD)",
    },
    "posmood": {
        "subject": "id",
        "marker": "posmood ~ other_ws + t1 + t2",
        "outcome": "genderf ~ level + rcs(log_variance)",
    },
    "reisby": {"subject": "id", "marker": "hamd ~ week", "random": "week", "outcome": "endog ~ b0 + b1 + sd"},
    "sleepstudy": {"subject": "Subject", "marker": "Reaction ~ Days", "random": "Days"},
}


@pytest.mark.parametrize("name", REAL)
def test_real_data_are_read_and_fitted(name, shared, hurried):
    fit = quick(jv.JointModel(**REAL[name]), jv.read(shared / "data" / f"{name}.csv"), chains=2)
    assert np.isfinite(fit.summary()[["mean", "sd"]]).all().all()
    if name == "epileptic":
        assert fit.result.data.floored > 100
    if name == "heart_valve":
        assert fit.result.data.without_visits == 35


def test_text_in_a_real_time_column_is_named(shared):
    with pytest.raises(jv.InputError, match="'Time_Elapsed' should hold numbers, but has 'Booking'"):
        quick(jv.JointModel("ID", "SBP ~ Time_Elapsed"), jv.read(shared / "data" / "bp_preg.csv"))
