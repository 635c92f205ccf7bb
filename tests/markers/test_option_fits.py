"""The marker's options as a user meets them."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from helpers import by_ml, encode, quick
from scipy import stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import jvtorch as jv
from jvtorch.examples import MARKER_CASES, cohort, design
from jvtorch.fitting.preparing import prepare

MODEL = jv.JointModel("id", "y ~ t", time="t")
ALONE = {"outcome": None, "random": "1"}


def marker_values(case, without=("outcome", "b1")):
    return {
        name: value for name, value in MARKER_CASES[case].values.items() if not any(word in name for word in without)
    }


@pytest.mark.parametrize("case", ["student_t_limits", "contaminated", "between_variance", "variance_slope", "inertia"])
def test_simulated_values_are_recovered_with_their_covariance(case):
    model, values = MARKER_CASES[case].model.replace(**ALONE), marker_values(case)
    fit = by_ml(model, model.simulate(design(700, 1), values, seed=1))
    table = fit.summary()
    assert fit.converged
    np.testing.assert_array_less(
        (table["mean"] - pd.Series(values).reindex(table.index, fill_value=0)).abs(), 3.3 * table["sd"]
    )
    # Centred terms keep their meaning only on a design with the same means.
    copies = pd.concat(
        [design(700, 1).assign(id=lambda each, copy=copy: each["id"] + 700 * copy) for copy in range(120)]
    )
    simulated = model.replace(limits=None).simulate(copies, table["mean"], seed=0)
    at = {"z": 1.0} if case == "between_variance" else {}
    kept = simulated[simulated["z"].between(0.7, 1.3) | (not at)].pivot(index="id", columns="t", values="y")
    np.testing.assert_allclose(fit.within_covariance([0, 1, 4], at), kept[[0, 1, 4]].cov(), rtol=0.05)


def test_a_learned_transform_finds_the_logarithm_in_the_markers_units():
    visits = cohort("binary", 600)
    fit = by_ml(MODEL.replace(random="t", transform="spline"), visits.assign(y=np.exp(0.4 * visits["y"])))
    curve = fit.transform_curve()["transformed"].loc[1.5:14]
    assert np.corrcoef(curve, np.log(curve.index))[0, 1] > 0.999
    kept = fit.transform_curve()["transformed"].pipe(lambda each: each[(each - each.index).abs() < 0.3].index)
    line = stats.linregress(np.log(curve.index), curve)
    assert fit.summary().loc["mean[Intercept]", "mean"] == pytest.approx(line.intercept + 1.6 * line.slope, abs=0.15)
    assert kept.min() < np.exp(0.4 * visits["y"]).median() < kept.max()  # it crosses the diagonal on both sides
    assert fit.check()["passed"].all()
    logged = by_ml(MODEL.replace(random="t"), visits)
    jacobian = -(np.log(0.4) + 0.4 * visits["y"]).sum()
    assert fit.log_likelihood == pytest.approx(logged.log_likelihood + jacobian, abs=8)
    ours, exact = (
        each.predict(data.head(30), times=[6])
        for each, data in ((fit, visits.assign(y=np.exp(0.4 * visits["y"]))), (logged, visits))
    )
    width = exact["marker_upper"] - exact["marker_lower"]  # each end has a Monte Carlo error of 3% of it
    np.testing.assert_array_less((np.log(ours["marker_upper"]) / 0.4 - exact["marker_upper"]).abs(), 0.1 * width)
    assert jv.plots.transform(fit).axes[0].get_xlabel() == "y, as recorded"


def test_a_rating_scale_recovers_its_cutpoints_and_is_a_cumulative_probit():
    model, values = MARKER_CASES["ratings"].model.replace(**ALONE), marker_values("ratings")
    visits = model.simulate(design(700, 1), values, seed=1)
    cutpoints = by_ml(model, visits).transform_curve()["transformed"]
    true = [value for name, value in values.items() if "cutpoint" in name]
    line = stats.linregress(cutpoints, true)
    np.testing.assert_allclose(line.intercept + line.slope * cutpoints, true, atol=0.08)
    plain = by_ml(model.replace(random="0", random_variance=False), visits)
    assert plain.log_likelihood == pytest.approx(
        OrderedModel(visits["y"], visits[["t"]]).fit(method="bfgs", disp=False).llf, abs=1e-3
    )


def test_limits_are_in_the_columns_units_whatever_the_left_side():
    visits = cohort("binary", 80).assign(x=lambda each: np.exp(each["y"]))
    model = MODEL.replace(random_variance=False)
    expected = by_ml(model.replace(limits=(3, None)), visits).log_likelihood
    zeros = visits.assign(x=visits["x"].where(visits["y"] > 3, 0), lod=np.where(visits["y"] > 4, np.nan, np.exp(3)))
    for marker, limits, data in (
        ("log(x) ~ t", (np.exp(3), np.inf), zeros),
        ("log(x) ~ t", ("lod", None), zeros),
        ("I(-y) ~ t", (3, None), visits),
        ("y ~ t", [3, 1000], visits.assign(y=visits["y"].clip(3))),
    ):
        assert by_ml(model.replace(marker=marker, limits=limits), data).log_likelihood == pytest.approx(
            expected, abs=0.02
        )
    values = {"mean[Intercept]": 3, "mean[t]": 0, "log_variance[Intercept]": 0, "random_sd[b0]": 1}
    simulated = model.replace(marker="log(x) ~ t", limits=(20.1, None)).simulate(design(300), values, seed=1)
    assert (simulated["x"] == 20.1).mean() == pytest.approx(0.5, abs=0.06)


def test_a_missing_code_beyond_a_limit_is_still_named():
    visits = cohort("limits", 100)
    with pytest.warns(jv.DataWarning, match="999"):
        encode(MODEL.replace(limits=(2, 5)), visits.assign(y=visits["y"].mask(visits.index < 3, 999)))


@pytest.mark.parametrize(
    ("case", "check", "option"),
    [
        ("student_t", "ceiling: length of the upper tail", "distribution='student_t'"),
        ("limits", "ceiling: share at the highest value", "limits=(None, high)"),
        ("transform", "skew overall", "transform='spline'"),
    ],
)
def test_a_failed_check_names_the_option_that_answers_it(case, check, option):
    model, visits = MARKER_CASES[case].model.replace(outcome=None), cohort(case, 500)
    before = by_ml(MODEL.replace(random="t"), visits).check().loc[check]
    assert not before["passed"]
    assert f"try {option}" in before["note"]
    after = by_ml(model, visits)
    assert after.check()["passed"].all()
    assert after.check("subjects")["p_value"].mean() == pytest.approx(0.5, abs=0.02)


def test_ties_leave_a_heavy_tailed_posterior_proper():
    visits = cohort("student_t", 150)
    visits["y"] = visits["y"].round().mask(visits["id"] % 5 == 0, 4)
    fit = by_ml(MODEL.replace(distribution="student_t"), visits)
    assert fit.log_likelihood < len(visits) * np.log(12 / (2 * np.pi)) / 2  # the densest that rounding allows
    assert fit.summary().loc["random_sd[log_variance]", "mean"] < 4
    assert "floored" in str(fit)


def test_priors_on_the_new_parameters_are_the_users():
    priors = {"marker_df": "gamma(3, 1)", "transform": "normal(1, 0.1)", "log_between_variance[z]": "normal(2, 0.5)"}
    model = MODEL.replace(distribution="student_t", transform="spline", between_variance="z", priors=priors)
    program, names = model.pyro_model(cohort("binary", 30))
    drawn = pyro.infer.Predictive(pyro.poutine.uncondition(program), num_samples=2)()
    assert drawn["marker"].isfinite().all()
    blueprint = prepare(*encode(model, cohort("binary", 30)))[0]
    prior, joint = blueprint.prior(), blueprint.joint
    draws = pd.DataFrame(joint.report(prior.draw(2000, np.random.default_rng(0))), columns=names)
    ratio = next(name for name in names if name.startswith("transform"))
    laws = {"marker_df": stats.gamma(3, 2), ratio: stats.norm(1, 0.1), "log_between_variance[z]": stats.norm(2, 0.5)}
    for name, law in laws.items():
        assert stats.kstest(draws[name], law.cdf).pvalue > 1e-3
        values = draws.iloc[[0, 0]].assign(**{name: law.ppf([0.2, 0.9])})
        population = joint.restore(torch.tensor(values.to_numpy()))
        slope = {"marker_df": values[name] - 2, ratio: values[name]}.get(name, 1)
        expected = np.diff(law.logpdf(values[name]) + np.log(slope))
        np.testing.assert_allclose(prior.log_density(population).diff(), expected, atol=1e-5)


def test_columns_named_like_the_new_effects_stay_columns_without_their_option():
    visits = cohort("binary", 60).assign(inertia=lambda each: each["z"], u1=lambda each: each["years"])
    assert encode(MODEL.replace(outcome="w ~ b0 + inertia + u1"), visits)[1].covariates.std(0)[-2:].min() > 0.5
    with pytest.raises(jv.InputError, match="Rename the column"):
        encode(MODEL.replace(outcome="w ~ inertia", residual="ar1", random_inertia=True), visits)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"limits": (0, 5), "residual": "ar1"}, "cannot go with residual='ar1'"),
        ({"distribution": "ordinal", "residual": "unstructured"}, "cannot go with"),
        ({"distribution": "ordinal", "transform": "spline"}, "takes no"),
        ({"distribution": "ordinal"}, "3 to 31 ratings"),
        ({"distribution": "student"}, "student_t"),
        ({"transform": "log"}, "spline"),
        ({"limits": 5}, r"\(low, high\)"),
        ({"limits": (5, 1)}, "below the high"),
        ({"limits": (100, None)}, "Every value"),
        ({"limits": ("end", "entry")}, "below the high"),
        ({"limits": ("lod", None)}, "lod"),
        ({"random_inertia": True}, "needs residual='ar1'"),
        ({"random_variance": "0 + t"}, "needs its intercept"),
        ({"random_variance": "t", "outcome": "w ~ u2"}, "only b0, level, u1"),
        ({"between_variance": "z", "random": "0"}, "nothing to widen"),
        ({"between_variance": "z + I(2 * z)"}, "collinear"),
        ({"priors": {"marker_df": "gamma(2, 1)"}}, "has no marker_df"),
    ],
)
def test_what_cannot_be_fitted_is_refused(arguments, message):
    with pytest.raises(jv.InputError, match=message):
        quick(MODEL.replace(**arguments), cohort("binary", 30))


def test_probabilities_are_not_compared_with_densities():
    visits = cohort("ratings", 40)
    fits = [by_ml(MODEL.replace(random_variance=False, distribution=each), visits) for each in ("normal", "ordinal")]
    with pytest.raises(jv.InputError, match="a probability is not a density"):
        jv.compare(fits)
