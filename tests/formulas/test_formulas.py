"""A formula computes what it says, or is refused with what to write; and what it learns is nobody's own value."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import encode
from scipy.interpolate import BSpline

import jvtorch as jv
from jvtorch.errors import DataWarning, unknown
from jvtorch.formulas.design import Design
from jvtorch.formulas.syntax import parse_terms
from jvtorch.storage.format_1_formulas import upgrade_formulas
from jvtorch.storage.schema import Stored

MODEL = jv.JointModel("id", "y ~ t")


@pytest.fixture(scope="module")
def visits():
    random, ids = np.random.default_rng(0), np.repeat(np.arange(61), 3)
    people = pd.DataFrame({"age": random.uniform(50, 80, 61), "sex": random.choice(["f", "m"], 61)})
    people = people.assign(arm=random.integers(0, 2, 61), flag=random.random(61) < 0.5, w=random.integers(0, 2, 61))
    return people.iloc[ids].assign(
        id=ids, t=np.sort(random.uniform(0, 5, (61, 3))).ravel(), x=random.uniform(1, 2, 183), y=random.normal(size=183)
    )


def learn(formula, frame):
    return Design.learn(parse_terms(formula, "marker"), frame, {})


CONDITIONS = {
    "I((age > 60) + (arm > 0) + (sex == 'm'))": lambda old, arm, male, flag: old + arm + male,
    "I((age > 60) - (arm > 0))": lambda old, arm, male, flag: old - arm,
    "I(-(age > 60))": lambda old, arm, male, flag: -old,
    "I((age > 60) * (arm > 0) + (sex != 'f'))": lambda old, arm, male, flag: old * arm + male,
    "I(((age > 60) | (arm > 0)) + ~(sex == 'm'))": lambda old, arm, male, flag: np.maximum(old, arm) + 1 - male,
    "I((flag & arm) + ~flag - flag)": lambda old, arm, male, flag: flag * arm + 1 - 2 * flag,
    "I((flag == TRUE) + (flag == FALSE) * arm)": lambda old, arm, male, flag: flag + (1 - flag) * arm,
    "I(maximum(age > 60, arm > 0) + abs(sex == 'm'))": lambda old, arm, male, flag: np.maximum(old, arm) + male,
    "I(where(flag, age > 60, arm > 0) + (arm > 0))": lambda old, arm, male, flag: np.where(flag, old, arm) + arm,
    "I((age > 60) + (arm > 0) >= 2)": lambda old, arm, male, flag: old * arm,
    "exp(age > 60)": lambda old, arm, male, flag: np.exp(old),
    "center((age > 60) + (arm > 0))": lambda old, arm, male, flag: old + arm - np.mean(old + arm),
}


@pytest.mark.parametrize("term", CONDITIONS)
def test_a_condition_is_one_or_zero(term, visits):
    parts = (visits["age"] > 60, visits["arm"], visits["sex"] == "m", visits["flag"])
    found = encode(MODEL.replace(marker=f"y ~ {term}", time="t"), visits)[1].fixed[:, 1]
    np.testing.assert_allclose(found, CONDITIONS[term](*(part.to_numpy(float) for part in parts)), atol=1e-14)


def test_conditions_add_up_on_left_sides_and_in_offsets(visits):
    total, people = "(age > 60) + (arm > 0)", visits.groupby("id").first()
    expected = 1 * (people["age"] > 60) + people["arm"]
    counts = encode(MODEL.replace(outcome=f"I({total}) ~ sd + offset({total})", family="poisson"), visits)[1]
    assert counts.outcome.tolist() == counts.observations.offset.tolist() == expected.tolist()
    survival = encode(MODEL.replace(outcome=f"Surv({total} + 9, ~flag) ~ sd", time="t"), visits)[1]
    assert survival.observations.time.tolist() == (expected + 9).tolist()
    assert survival.outcome.tolist() == (1 - people["flag"]).tolist()
    marker = encode(MODEL.replace(marker="I((t > 1) + (t > 3)) ~ t"), visits)[1].marker
    assert marker.tolist() == np.digitize(visits["t"], [1, 3]).tolist()


def test_a_transform_used_twice_in_a_term_keeps_what_it_learned(visits):
    found = learn("0 + I(center(t) * center(t))", visits).matrix(visits.head(3))[:, 0]
    np.testing.assert_allclose(found, (visits["t"].head(3) - visits["t"].mean()) ** 2)


REFUSED = [
    *((f"y ~ {terms}", "I(t ** 2)") for terms in ("t + t*t", "t:t", "t^2", "t**2", "t*t*x", "t*sex*t", "t*(t + x)")),
    ("y ~ log(t):np.log(t)", "I(log(t) ** 2)"),
    ("y ~ (t*x)**2", "I((t * x) ** 2)"),
    ("y ~ (t - 1)**2", "I(x - 60)"),
    ("y ~ t / x", "I(t / x)"),
    ("y ~ t - x", "I(... - x)"),
    ("y ~ (0 + t)", "outside any brackets"),
    ("y - x ~ t", "I(y - x)"),
    ("y * y ~ t", "I(y * y)"),
    ("w ~ b0*b0", "I(b0 ** 2)"),
    ("w ~ age*age*sd", "I(age ** 2)"),
    ("w ~ sd / level", "I(sd / level)"),
    ("y ~ I((age > 60) & arm == 0)", "each comparison in brackets"),
    ("y ~ I(flag & age)", "columns of 0 and 1"),
    ("y ~ I(C(arm))", "must be outermost"),
    ("y ~ factor(arm)", "Write C(arm)"),
    ("y ~ as.factor(arm)", "Write C(arm)"),
    ("y ~ relevel(factor(sex), ref='m')", "reference={'sex': ...}"),
    ("y ~ as.numeric(sex)", "I(sex == 'level')"),
    ("y ~ splines::ns(t, 3)", "rcs(t, knots=4)"),
    ("y ~ s(t)", "no penalised smooths"),
    ("y ~ ifelse(t > 1, 1, 0)", "where(condition, a, b)"),
    ("y ~ I(arm %in% c(1, 2))", "I((x == 1) | (x == 2))"),
    ("y ~ I(!flag)", "negate one by ~"),
    ("cbind(y, x) ~ t", "several markers or outcomes as a dictionary"),
    ("w ~ sd + strata(sex)", "is for a hazard"),
    ("w ~ sd + cluster(id)", "one level of grouping"),
    ("w ~ sd + tt(age)", "age:time"),
]


@pytest.mark.parametrize(("formula", "cure"), REFUSED)
def test_a_refusal_says_what_to_write(formula, cure, visits):
    with pytest.raises(jv.InputError, match=re.escape(cure)):
        encode(MODEL.replace(**{"outcome" if formula.startswith("w") else "marker": formula}), visits)


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("(t + x)**2", "Intercept t x t:x"),
        ("(t + x)*(t + x)", "Intercept t x t:x"),
        ("t*x + t", "Intercept t x t:x"),
        ("t*x - t:x - 1", "t x"),
        ("sex*sex + arm*arm", "Intercept sex[T.m] arm"),
        ("sex / t", "Intercept sex[T.m] sex[f]:t sex[m]:t"),
        ("arm / t", "Intercept arm arm:t"),
    ],
)
def test_harmless_repeats_do_what_r_does(formula, names, visits):
    assert encode(MODEL.replace(marker=f"y ~ {formula}"), visits)[0].fixed.names == names.split()


def test_a_setting_may_be_true_as_in_r(visits):
    found = learn("0 + poly(t, 2, raw=TRUE)", visits).matrix(visits)
    np.testing.assert_allclose(found, visits[["t"]].to_numpy() ** [1, 2])


def test_arguments_from_r_get_advice(visits):
    for name, advice in {"weights": "takes no weights", "subset": "Select the rows", "data": "go to the fit"}.items():
        with pytest.raises(jv.InputError, match=advice):
            MODEL.replace(**{name: "x"})
        with pytest.raises(jv.InputError, match=advice):
            MODEL.fit(visits, **{name: "x"})


def test_only_a_slip_gets_a_suggestion():
    known = ["height", "sbp1", "bs", "sin", "age_years", "visit date", "center", "outcome[b1]", "outcome[sex[T.m]]"]
    slips = {"hieght": "height", "SBP_1": "sbp1", "age": "age_years", "visit.date": "visit date", "centre": "center"}
    slips |= {"outcome[sex]": "outcome[sex[T.m]]"}
    for name in [*slips, "weight", "sbp2", "ns", "s", "cluster", "outcome[bmi]", ""]:
        offered = re.findall(r"Did you mean '(.*)'\?", str(unknown("column", name, known)))
        assert offered == ([slips[name]] if name in slips else [])


@pytest.mark.parametrize("term", ["bs({}, df=6)", "bs({}, 4, degree=1)", "cr({}, df=5)", "cc({}, df=4)", "rcs({}, 5)"])
@pytest.mark.parametrize("column", ["age", "t", "round(age)", "log(age)"])
def test_a_spline_stores_no_subjects_own_value(term, column, visits):
    frame = visits.set_index("id")
    values = pd.Series(learn(f"0 + {column}", frame).matrix(frame)[:, 0], frame.index)
    (state,) = learn(term.format(column), frame).transform_state.values()
    for knot in state["knots"]:
        assert values.index[np.isclose(values, knot, rtol=1e-9)].nunique() not in range(1, 5)
    if not term.startswith("rcs"):
        assert (state["lower_bound"], state["upper_bound"]) == (state["knots"][0], state["knots"][-1])
        margins = np.array([values.min() - state["lower_bound"], state["upper_bound"] - values.max()])
        assert ((margins >= 0) & (margins < 0.13 * np.ptp(values))).all()


def test_wider_bounds_span_the_same_curves_and_shared_or_given_ones_stay(visits):
    frame = visits.set_index("id")
    t, found = frame["t"].to_numpy(), learn("bs(t, knots=[2, 3])", frame).matrix(frame)
    exact = BSpline.design_matrix(t, [t.min()] * 4 + [2, 3] + [t.max()] * 4, 3).toarray()
    np.testing.assert_allclose(found @ np.linalg.lstsq(found, exact)[0], exact, atol=1e-10)
    (state,) = learn("bs(wave, df=4, upper_bound=7)", frame.assign(wave=[0, 1, 2] * 61)).transform_state.values()
    assert state["knots"] == [0] * 4 + [1] + [7] * 4


def stored(**formulas):
    """The part of a format-1 encoding that its formulas bear on."""
    design = Stored("design", {"transform_state": {"scale((numbers_0_ > 60.0) + (codes_1_ == 1))": {}}})
    model = {"marker": "y ~ t", "random": "1", "variance": "1", "outcome": None} | formulas
    return {"model": Stored("model", model), "outcome": Stored("coding", {"offset": design})}


@pytest.mark.parametrize(
    ("role", "written", "fitted"),
    [
        ("marker", "y ~ scale((age>60)+(sex=='m')) + t", "y ~ scale((age > 60) | (sex == 'm')) + t"),
        ("marker", "y - x ~ I(-(`a b` > 1)) - t", "y ~ I(~(`a b` > 1))"),
        ("variance", "I((a > 1) + (b > 1) + x)", "I(((a > 1) | (b > 1)) + x)"),
        ("variance", "I((a > 1) & b == 0)", "I(((a > 1) & b) == 0)"),
        ("random", "(0 + t)", "t"),
        ("outcome", "w ~ b0*b0 + first(`a b`) - 1", "w ~ 0 + b0 + first(`a b`)"),
    ],
)
def test_a_format_1_formula_is_reworded_to_what_was_fitted(role, written, fitted):
    encoding = stored(**{role: written})
    with pytest.warns(DataWarning, match="keeps those numbers"):
        upgrade_formulas(encoding)
    assert encoding["model"] == stored(**{role: fitted})["model"]
    (key,) = encoding["outcome"].fields["offset"].fields["transform_state"]
    assert key == "scale((numbers_0_ > 60.0) | (codes_1_ == 1))"


@pytest.mark.filterwarnings("error")
def test_other_format_1_formulas_stay_as_written():
    formulas = {"marker": "y~t*t + I(x+(age>60)) + sex/t", "outcome": "Surv(end,w==1) ~ rcs(sd, knots=[-1,2,3])"}
    upgrade_formulas(encoding := stored(**formulas))
    assert encoding["model"] == stored(**formulas)["model"]
