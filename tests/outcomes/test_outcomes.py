"""What each family makes of its data, and what follows from its fit."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from helpers import by_ml, new_subjects, quick
from scipy import special
from statsmodels.miscmodels.ordinal_model import OrderedModel

import jvtorch as jv
from jvtorch.examples import CASES, cohort
from jvtorch.formulas.latent import bent_names

CLASSES = ["none", "mild", "severe"]


def plain_regression(case, people):
    offset, codes = np.log(people["years"]), people["w"].cat.codes if case in ("ordinal", "nominal") else None
    if case == "ordinal":
        return OrderedModel(codes, people[["z"]], distr="logit").fit(method="newton", disp=False)
    if case == "nominal":
        return sm.MNLogit(codes, sm.add_constant(people[["z"]])).fit(disp=False)
    if case == "gaussian":
        return smf.ols("w ~ z", people).fit()
    settings = {} if case == "probit" else {"offset": offset}
    return getattr(smf, case.replace("_", ""))("w ~ z", people, **settings).fit(disp=False)


@pytest.mark.parametrize("case", ["probit", "ordinal", "nominal", "gaussian", "poisson", "negative_binomial"])
def test_without_latent_terms_each_family_equals_statsmodels(case):
    model, visits = CASES[case].model, cohort(case, 300)
    outcome = model.specification.outcome.replace("b0 + log_variance + ", "")
    model = model.replace(outcome=outcome, random_variance=False, random="1")
    marker = model.replace(outcome=None, family="binary", levels=None)
    fit, other = by_ml(model, visits), plain_regression(case, visits.groupby("id").first())
    assert fit.log_likelihood - by_ml(marker, visits).log_likelihood == pytest.approx(other.llf, abs=1e-3)
    slopes, se = (np.ravel(each.loc["z"]) for each in (other.params, other.bse))
    table, simpler = (
        each[each.index.str.endswith("[z]")] for each in (fit.summary(), fit.comparators().loc["least squares"])
    )
    np.testing.assert_allclose([table["mean"], simpler["estimate"]], [slopes] * 2, atol=1e-3)
    np.testing.assert_allclose([table["sd"], simpler["se"]], [se] * 2, rtol=0.01)
    contrast = fit.contrast({"z": (1, 0)})
    found = contrast.iloc[:, :3].to_numpy() if "difference" in contrast else np.log(contrast.iloc[:, :3])
    np.testing.assert_allclose(found, table[["mean", "2.5%", "97.5%"]], atol=0.07 * se.max())
    assert ("difference" in contrast) == (case in ("probit", "gaussian"))


def expected_by_hand(case, values, b0, b1, u):
    """Given each subject's effects, at z = 1 and 2 years."""

    def linear(group="outcome"):
        terms = {"Intercept": 1, "b0": b0, "b1": b1, "log_variance": u, "z": 1, "I(b0 ** 2)": b0**2, "b0:b1": b0 * b1}
        return sum(values.get(f"{group}[{name}]", 0) * term for name, term in terms.items())

    if case == "ordinal":
        above = [special.expit(linear() - cut) for _, cut in values.filter(like="cutpoint").items()]
        return [1 - above[0], above[0] - above[1], above[1]]
    if case == "nominal":
        return special.softmax([0 * u, *(linear(f"outcome[{level}]") for level in CLASSES[1:])], 0)
    inverse = {"probit": special.ndtr, "curved": special.expit, "gaussian": np.positive}.get(
        case, lambda g: 2 * np.exp(g)
    )
    return [inverse(linear())]


@pytest.mark.parametrize("case", ["probit", "ordinal", "nominal", "gaussian", "negative_binomial", "curved"])
def test_predictions_equal_importance_sampling(case):
    fit = by_ml(CASES[case].model, cohort(case, 700, seed=3))
    patient = pd.DataFrame({"id": "new", "t": [0, 1, 3], "y": [5.0, 3.5, 4.6], "z": 1, "years": 2})
    draws = fit.draws.sample(150_000, replace=True, random_state=0)
    effects, weights = new_subjects(draws, patient)
    own = expected_by_hand(case, draws, *effects)
    found = fit.predict(patient).filter(regex=r"^(risk|expected|risk\[.*\])$").iloc[0]
    np.testing.assert_allclose(found, [np.average(each, weights=weights) for each in own], atol=0.012, rtol=0.02)


@pytest.mark.parametrize("case", ["ordinal", "nominal", "gaussian", "poisson", "negative_binomial", "curved"])
def test_checks_pass_on_a_true_model(case):
    table = by_ml(CASES[case].model, cohort(case, 300, seed=6)).check()
    assert table["passed"].all()
    assert table.index.str.contains("decile").sum() == 10


@pytest.mark.parametrize(
    ("source", "family", "check"),
    [
        ("negative_binomial", "poisson", "outcome: dispersion"),
        ("poisson", "gaussian", "outcome: skew"),
        ("nominal", "ordinal", "proportional odds: z"),
    ],
)
def test_checks_catch_the_wrong_family(source, family, check):
    model = CASES[family].model.replace(random_variance=False, random="1", outcome="w ~ b0 + z")
    assert not by_ml(model, cohort(source, 1500)).check().loc[check, "passed"]


@pytest.mark.parametrize(
    ("case", "measures"),
    [("ordinal", ["AUC[none]", "Brier score[severe]"]), ("poisson", ["root mean squared error", "calibration slope"])],
)
def test_cross_validation(case, measures):
    held_out = CASES[case].model.cross_validate(
        cohort(case, 600), folds=2, method="ml", predictions=True, progress=False, seed=1
    )
    table = jv.accuracy(held_out)
    assert len(held_out) == 600
    assert table.loc[measures, "se"].gt(0).all()
    slopes = table[table.index.str.startswith("calibration slope")]
    assert ((slopes["estimate"] - 1).abs() < 3.5 * slopes["se"]).all()
    assert len(jv.plots.calibration(held_out).axes) == len(slopes)


def test_a_gaussian_outcome_changes_only_by_its_units(hurried):
    model, visits = CASES["gaussian"].model, cohort("gaussian", 100)
    first, second = (quick(model, each).effects() for each in (visits, visits.assign(w=1e6 * visits["w"] + 1e9)))
    np.testing.assert_allclose(second["difference"] / 1e6, first["difference"], atol=0.01)


def test_ordered_classes_may_be_numbers_categoricals_or_listed():
    visits, model = cohort("ordinal", 100), jv.JointModel("id", "y ~ t", outcome="w ~ b0", family="ordinal")
    codings = [(model, visits), (model, visits.assign(w=10 * visits["w"].cat.codes - 5))]
    codings.append((model.replace(levels=CLASSES), visits.assign(w=visits["w"].astype(str))))
    first, *others = (by_ml(*each).summary() for each in codings)
    assert list(others[0].index[-2:]) == ["cutpoint[-5|5]", "cutpoint[5|15]"]
    for other in others:
        np.testing.assert_allclose(other["mean"], first["mean"])
    reordered = by_ml(model.replace(family="nominal", reference={"w": "severe"}), visits)
    assert list(reordered.effects().index) == [("b0", "none"), ("b0", "mild")]


def test_lookalike_outcomes_are_not_compared():
    visits, model = cohort("poisson", 60), jv.JointModel("id", "y ~ t", outcome="w ~ b0", family="poisson")
    fits = {
        family: by_ml(model.replace(family=family), visits) for family in ("poisson", "negative_binomial", "gaussian")
    }
    with pytest.raises(jv.InputError, match="kind of outcome"):
        jv.compare(fits)
    del fits["gaussian"]
    assert jv.compare(fits).loc["poisson", "aic"] == fits["poisson"].aic


@pytest.mark.parametrize(
    ("arguments", "outcome", "message"),
    [
        ({"family": "ordinal"}, ["b", "a", "c"], "Give the order"),
        ({"family": "ordinal", "levels": ["a", "b"]}, ["b", "a", "c"], r"'c' \(subject 2\), not one of"),
        ({"family": "ordinal", "levels": ["a", "b", "c", "d"]}, ["b", "a", "c"], "No subject .* 'd'"),
        ({"family": "ordinal", "reference": {"w": 1}}, [0, 1, 2], "no reference level"),
        ({"family": "ordinal", "outcome": "w ~ 0 + b0"}, [0, 1, 2], "Leave out the 0"),
        ({"family": "nominal"}, [0, 1], "family='binary'"),
        ({"family": "poisson"}, [0, 1.5], r"'1.5' \(subject 1\), but a count"),
        ({"family": "poisson"}, [-1, 3], "a count is a whole number"),
        ({"family": "poisson", "outcome": "w ~ b0 + offset(log(w))"}, [0, 2], "not a finite number"),
        ({"family": "poisson", "outcome": "w ~ b0:offset(z)"}, [0, 2], "a term of its own"),
        ({"family": "poisson", "outcome": "w ~ offset(b0)"}, [0, 2], "can only be a predictor"),
        ({"family": "gaussian"}, [3], "is 3 for every subject"),
        ({"family": "gaussian"}, ["1.5", "high"], "should hold numbers"),
        ({"outcome": "w ~ b0 + offset(z)"}, [0, 1], "is for counts"),
        ({"levels": [0, 1]}, [0, 1], "`levels` is for"),
        ({"baseline": "weibull"}, [0, 1], "`baseline` is for"),
        ({"family": "survival"}, [0, 1], "is written Surv"),
        ({"family": "poison"}, [0, 1], "Did you mean 'poisson'"),
        ({"priors": {"outcome_sd": "half_normal(1)"}}, [0, 1], "has no outcome_sd"),
    ],
)
def test_an_outcome_without_meaning_is_refused(arguments, outcome, message):
    visits = cohort("binary", 30)
    visits["w"] = np.array(outcome)[visits["id"] % len(outcome)]
    with pytest.raises(jv.InputError, match=message):
        by_ml(jv.JointModel("id", "y ~ t", **{"outcome": "w ~ b0"} | arguments), visits)


@pytest.mark.parametrize(
    ("terms", "bent"),
    [("b0:variance + level", ()), ("rcs(b0) + b1", ("b0",)), ("b0:b1", ("b0",)), ("I(b1 ** 2) + b0:b1", ("b1",))],
)
def test_only_the_directions_that_bend_get_nodes(terms, bent):
    assert (
        bent_names(jv.JointModel("id", "y ~ t", random="t", outcome=f"w ~ {terms}").specification.outcome_terms) == bent
    )


def real_fits(name, folder):
    visits = jv.read(folder / f"{name}.csv")
    if name == "paquid":
        marker = {"marker": "IST ~ age + CEP", "random": "age", "time": "age"}
        return jv.JointModel(
            "ID", **marker, outcome="Surv(age_init, agedem, dem) ~ level + b1 + sd + CEP + male"
        ), visits
    if name == "aids":
        marker = {"marker": "CD4 ~ obstime", "random": "obstime", "time": "obstime"}
        return jv.JointModel("patient", **marker, outcome="Surv(Time, death) ~ level + b1 + sd + drug"), visits
    if name == "posmood":
        terms = "other_bs + other_ws + genderf"
        return jv.JointModel("id", f"posmood ~ {terms}", variance=terms), visits
    outcome = {
        "outcome": "Final.Diagnosis. ~ level + sd",
        "family": "ordinal",
        "levels": ["None", "PIH", "Preeclampsia"],
    }
    visits = visits[visits["Time_Elapsed"] != "Booking"].replace(["PET", "Eclampsia"], "Preeclampsia")
    return jv.JointModel("ID", "SBP ~ Time_Elapsed", **outcome), visits


@pytest.mark.parametrize(
    "name", ["bp_preg", *(pytest.param(each, marks=pytest.mark.slow) for each in ("paquid", "aids", "posmood"))]
)
def test_real_fits_converge_with_defaults(name, shared):
    assert quick(*real_fits(name, shared / "data")).converged


@pytest.mark.parametrize("case", ["poisson", "survival", "nominal"])
def test_power_sensitivity_keeps_offsets_times_and_classes(case):
    model, visits = CASES[case].model.replace(random="1"), cohort(case, 200)
    visits["y"] += 5
    table = model.power_sensitivity(visits, powers=[1], method="ml", progress=False)
    expected = by_ml(model, visits).effects()
    np.testing.assert_allclose(table.loc[1.0].loc[["z"], "ratio"], expected.loc[["z"], "ratio"], rtol=1e-3)
