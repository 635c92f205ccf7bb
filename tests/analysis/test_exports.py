import csv
import io
import re

import arviz as az
import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import by_ml, quick
from scipy import stats

import jvtorch as jv
from jvtorch.analysis import arviz_export
from jvtorch.analysis.spreadsheets import keyed, quoted
from jvtorch.analysis.table import Table

MIXED = jv.JointModel("id", "y ~ I(t / 10)", random_variance=False, time="t")


def test_arviz_gets_each_subjects_likelihood_and_the_same_loo(small, tmp_path):
    visits = small.assign(id=small["id"] + 100, y=small["y"].mask(small["id"] == 2))
    fit = quick(MIXED, visits, method="ml", draws=400)
    tree, draw = fit.to_arviz(individuals=True), fit.draws.iloc[7]
    np.testing.assert_array_equal(tree.posterior["mean[I(t ÷ 10)]"][0], fit.draws["mean[I(t / 10)]"])
    own = visits.query("id == 105")
    covariance = draw["random_sd[b0]"] ** 2 + np.exp(draw["log_variance[Intercept]"]) * np.eye(5)
    expected = stats.multivariate_normal.logpdf(
        own["y"], draw["mean[Intercept]"] + draw["mean[I(t / 10)]"] * own["t"] / 10, covariance
    )
    assert tree.log_likelihood["observed"].sel(subject=105, draw=7).item() == pytest.approx(expected, rel=1e-5)
    found = az.loo(fit.to_arviz(), pointwise=True).elpd_i
    assert found["subject_row"].to_numpy().tolist() == [0, 1, *range(3, 60)]
    np.testing.assert_allclose(found, fit.loo(pointwise=True)["elpd"].drop(102), atol=1e-3)

    fit.save(tmp_path / "fit.jvt")
    assert list(jv.load(tmp_path / "fit.jvt").to_arviz().children) == ["posterior"]
    with pytest.raises(jv.InputError, match="holds no data"):
        jv.load(tmp_path / "fit.jvt").to_arviz(log_likelihood=True)


def test_a_large_log_likelihood_is_thinned_within_chains_or_left_out(small, hurried, monkeypatch):
    fit = quick(MIXED, small, chains=4, draws=50)
    whole = fit.to_arviz().log_likelihood["observed"]
    monkeypatch.setattr(arviz_export, "USUAL_ENTRIES", 1)
    monkeypatch.setattr(arviz_export, "MOST_ENTRIES", 1)
    with pytest.warns(UserWarning, match="left out"):
        assert "log_likelihood" not in fit.to_arviz()
    tree = fit.to_arviz(log_likelihood=True)
    thinned = tree.log_likelihood["observed"]
    assert (whole.shape, thinned.shape, tree.posterior.sizes["draw"]) == ((4, 50, 60), (4, 36, 60), 50)
    np.testing.assert_allclose(thinned, whole.sel(draw=thinned["draw"]), rtol=1e-5)


def test_names_stay_distinct_in_arviz():
    assert arviz_export._variable_names(["a/b", "a÷b", "c"]) == ["a÷b_", "a÷b", "c"]


def cells(table):
    return {cell for row in csv.reader(io.StringIO(table.to_csv())) for cell in row}


def formulas(table):
    return {cell for cell in cells(table) if re.match(r"[-=+@]", cell) and pd.isna(pd.to_numeric(cell, "coerce"))}


@pytest.fixture
def awkward(small):
    """Every kind of text that a user gives begins as a formula does."""
    visits = small.assign(
        id="-s" + small["id"].astype(str),
        sex=small["sex"].map({"female": "=1+1", "male": "@male"}),
        w=(small["id"] % 3).map({0: "+a", 1: "-b", 2: "=c"}),
    )
    visits = visits.rename(columns={"id": "@id", "t": "+t", "age": "=age", "y": "-y"})
    options = {"family": "nominal", "random_variance": False, "time": "+t", "reference": {"w": "+a"}}
    return jv.JointModel("@id", "`-y` ~ `+t`", outcome="w ~ sex + `=age`", **options), visits


@pytest.mark.filterwarnings("ignore::jvtorch.errors.DataWarning")
def test_no_table_of_a_fit_writes_a_formula(awkward):
    model, visits = awkward
    fit = quick(model, visits, method="ml", draws=100)
    tables = [fit.summary(), fit.draws, fit.effects(), fit.contrast({"=age": (70, 60)}), fit.effect_curve("=age")]
    tables += [fit.subject_effects(), fit.fitted(), fit.icc(), fit.within_covariance(), fit.simulate(visits, seed=0)]
    tables += [fit.predict(visits), fit.predict(visits, times=[1]), fit.loo(pointwise=True), fit.comparators()]
    tables += [*map(fit.check, ("summary", "subjects", "marker")), jv.compare({"=a": fit, "+ b": fit})]
    assert list(map(formulas, tables)) == [set()] * len(tables)
    assert {"'=1+1", "'@male against =1+1", "'-b"} <= cells(fit.effects())
    assert set(fit.predict(visits).index) == set(visits["@id"])


@pytest.mark.filterwarnings("ignore::jvtorch.errors.DataWarning")
def test_no_table_of_a_model_writes_a_formula(awkward):
    model, visits = awkward
    options = {"method": "ml", "draws": 100, "seed": 1, "progress": False}
    tables = [model.describe(visits), model.two_stage(visits), model.population_mean(visits)]
    tables += [model.check_priors(visits, table=table) for table in ("summary", "marker")]
    tables += [held_out := model.cross_validate(visits, folds=2, predictions=True, **options), jv.accuracy(held_out)]
    tables += [model.simulate(visits, model.fit(visits, **options).summary()["mean"].to_dict(), seed=0)]
    assert list(map(formulas, tables)) == [set()] * len(tables)
    with pytest.raises(jv.InputError, match=r"`folds` .* to 1,000"):
        jv.examples.PAPER_MODEL.cross_validate(jv.examples.paper_simulation(1100), folds=1100)


def test_keys_stay_exact_until_they_are_written(tmp_path):
    plain = pd.DataFrame({"x": [-1.5, 2], "level": pd.Categorical(["-1", "=1+1"])}, pd.Index(["-a", "b"], name="id"))
    table = keyed(plain).reset_index().round(1)
    assert table["id"].tolist() == ["-a", "b"]
    with pytest.warns(jv.DataWarning, match="apostrophe"):
        assert table.to_csv(index=False, lineterminator="\n") == "id,x,level\n'-a,-1.5,-1\nb,2.0,'=1+1\n"
        table.to_excel(tmp_path / "table.xlsx", index=False)
    assert openpyxl.load_workbook(tmp_path / "table.xlsx").active["C3"].data_type == "s"
    assert formulas(plain) == {"-a", "=1+1"}


def test_ordinary_tables_are_left_as_they_are(small):
    table = by_ml(MIXED, small).fitted()
    assert type(table) is Table
    pd.testing.assert_frame_equal(quoted(small), small)
