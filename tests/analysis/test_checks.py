"""Checks and comparators on awkward data: no order, floors, statistics that are not finite, ties and separation."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import by_ml
from scipy import optimize, stats

import jvtorch as jv
from jvtorch.analysis.checks.table import check_table
from jvtorch.outcomes.observations import Observations
from jvtorch.outcomes.regressions import regress
from jvtorch.outcomes.table import FAMILIES

MARKER = jv.JointModel("id", "y ~ 1", random_variance=False)
JOINT = MARKER.replace(outcome="w ~ b0")
IN_ORDER = ["serial correlation", "variance, last visit less first"]


@pytest.fixture
def visits():
    """Six independent, shuffled visits each. `pair` has two visits at each of its values."""
    random = np.random.default_rng(0)
    subject, t = np.repeat(np.arange(150), 6), np.tile(np.arange(6.0), 150)
    y = random.normal(10, 1, 150)[subject] + random.normal(size=900)
    frame = pd.DataFrame({"id": subject, "t": t, "pair": t // 2, "y": y, "w": random.integers(2, size=150)[subject]})
    return frame.sample(frac=1, random_state=0)


def test_visits_without_an_order_are_given_none(visits):
    model = JOINT.replace(marker="y ~ pair")
    with pytest.warns(jv.DataWarning, match="no order: give the model's `time`"):
        assert list(model.describe(visits).columns) == ["all"]
    assert list(model.describe(visits, wave="pair").columns) == ["pair 0", "pair 1", "pair 2", "all"]
    with pytest.warns(jv.DataWarning, match="ARV is left out"):
        assert "ARV" not in model.two_stage(visits).index
    with pytest.raises(jv.InputError, match="needs a `time`"):
        model.population_mean(visits, working="ar1")
    fit = by_ml(MARKER.replace(variance="pair"), visits)
    table = fit.check().loc[IN_ORDER]
    assert table[["observed", "passed"]].isna().all(axis=None)
    assert table["note"].str.contains("`time`").all()
    with pytest.raises(jv.InputError, match="no `time`"):
        fit.icc([0, 2])
    variances = np.exp(fit.summary()["mean"].filter(like="log_variance") @ np.array([[1, 1, 1], [0, 1, 2]]))
    np.testing.assert_allclose(fit.icc(at={"pair": [0, 1, 2]})["within"], variances)


def test_a_column_that_stands_in_for_time_is_named(visits):
    model, visits = MARKER.replace(marker="y ~ t"), visits.assign(t=visits["t"] + visits["id"] / 200)
    assert model.describe(visits).columns.name == "visits ordered by t"
    assert model.replace(time="t").describe(visits).columns.name is None


@pytest.mark.parametrize("gap", ["tied", "missing"])
def test_tied_and_missing_times_fake_no_order(gap, visits):
    when = visits["pair"] if gap == "tied" else visits["t"].where(visits["t"] < 3)
    visits = visits.assign(when=when + visits["id"] / 200)
    model, means = JOINT.replace(time="when"), visits.groupby(["id", "when"])["y"].mean().to_numpy().reshape(-1, 3)
    assert by_ml(MARKER.replace(time="when"), visits).check().loc[IN_ORDER, "passed"].tolist() == [True, True]

    own, variability = visits.groupby("id").mean(), np.abs(np.diff(means)).mean(1)
    design = np.column_stack([stats.zscore(variability, ddof=1), stats.zscore(own["y"], ddof=1), np.ones(150)])
    expected = sm.Logit(own["w"], design).fit(disp=0).params
    np.testing.assert_allclose(model.two_stage(visits).loc["ARV", "estimate"], expected, rtol=1e-5)
    with pytest.warns(jv.DataWarning, match="450") if gap == "missing" else np.errstate():
        np.testing.assert_allclose(model.describe(visits).loc[("y", "mean")], [*means.mean(0), visits["y"].mean()])
    for working in ("ar1", "unstructured"):
        with pytest.raises(jv.InputError, match="order"):
            model.population_mean(visits, working=working)


@pytest.mark.parametrize(
    ("share", "sign", "strays"), [(0.25, 1, 0), (0.25, -1, 0), (0.03, 1, 0), (0.25, 1, 9), (0.8, 1, 0)]
)
def test_a_floor_or_a_ceiling_fails_its_check(share, sign, strays, visits):
    y = visits["y"].where(visits["y"] > visits["y"].quantile(share), 0).to_numpy(copy=True)
    y[np.flatnonzero(y == 0)[:strays]] = -1 - np.arange(strays)
    table = by_ml(MARKER, visits.assign(y=sign * y)).check().filter(like="floor" if sign > 0 else "ceiling", axis=0)
    assert table["observed"].iloc[1] == pytest.approx((y == 0).mean())
    assert not table["passed"].iloc[1]
    if share > 0.03 and not strays:
        assert not table["passed"].iloc[0]


def test_a_check_that_is_not_finite_keeps_its_row(visits):
    table = by_ml(MARKER.replace(time="t"), visits[visits["t"] < 2]).check()
    assert table.loc["skew within subjects", "passed"] is pd.NA
    assert table.loc["skew within subjects", "note"] == "needs more subjects with 3 or more visits"
    pairs = [
        ({"data": np.inf, "replicates": 1.0, "some": 9.0}, {"data": draw, "replicates": np.nan, "some": draw or np.inf})
        for draw in range(20)
    ]
    table = check_table(pairs, {}, 100)
    assert table["passed"].tolist() == [False, False, True]
    tail = "floor: length of the lower tail"  # under coarse rounding, some replicates lack it too
    assert check_table([({tail: np.nan}, {tail: draw or np.nan}) for draw in range(20)], {}, 100)["passed"].isna().all()
    assert table.loc["some", "note"] == "1 of 20 replicates are not finite"


@pytest.mark.parametrize("delayed", [False, True])
def test_cox_maximises_efrons_partial_likelihood(delayed):
    random = np.random.default_rng(0)
    x, event, entry = random.normal(size=120), random.random(120) < 0.8, delayed * random.integers(3, size=120)
    time = entry + np.ceil(2 * random.exponential(size=120) / np.exp(x))

    def loss(slope):
        risk, total = np.exp(slope * x), -slope * x[event].sum()
        for when in np.unique(time[event]):
            tied = risk[event & (time == when)]
            total += np.log(risk[(entry < when) & (time >= when)].sum() - np.arange(len(tied)) * tied.mean()).sum()
        return total

    best = optimize.minimize_scalar(loss).x
    curvature = (loss(best + 1e-3) - 2 * loss(best) + loss(best - 1e-3)) / 1e-6
    estimate, se, problem = regress(FAMILIES["survival"](), x[:, None], Observations.of(event, 0, entry, time))
    assert (estimate.item(), se.item(), problem) == (
        pytest.approx(best, 1e-5),
        pytest.approx(curvature**-0.5, 1e-5),
        "",
    )


@pytest.mark.parametrize(
    "family", ["binary", "probit", "poisson", "negative_binomial", "ordinal", "nominal", "survival"]
)
def test_a_group_without_events_loses_its_coefficient_and_no_other(family):
    random = np.random.default_rng(0)
    x, group = random.normal(size=150), np.arange(150) < 6
    cuts = [0] if family in ("binary", "probit", "survival") else [-1, 1]
    outcome = np.digitize(x + random.logistic(size=150), cuts) * ~group * 1.0
    outcome *= random.integers(1, 9, 150) if family == "negative_binomial" else 1
    seen, kind = Observations.of(outcome, time=random.exponential(size=150)), FAMILIES[family](classes=3)
    design = np.column_stack([group, x, np.ones(150)])[:, : 2 if family in ("ordinal", "survival") else 3]
    found = regress(kind, design, seen)
    rest = regress(kind, design[~group, 1:], seen.select(~group))
    assert np.isnan(found.estimate[0]).all()
    assert ("no maximum" in found.problem, rest.problem) == (True, "")
    np.testing.assert_allclose([found.estimate[1:], found.se[1:]], rest[:2], atol=1e-3)


def test_a_monotone_cox_likelihood_has_no_estimate():
    x = np.linspace(-2, 2, 40)
    found = regress(FAMILIES["survival"](), x[:, None], Observations.of(1, time=np.exp(-x)))
    assert np.isnan(found.estimate).all()
    assert "no maximum" in found.problem


def test_a_comparator_without_estimates_says_why(visits):
    model = jv.JointModel("id", "y ~ t", random="t", outcome="w ~ b0 + log_variance", time="t")
    with pytest.warns(jv.DataWarning, match=r"missing \(least squares\): too few subjects have enough visits"):
        table = model.two_stage(visits[(visits["t"] < 2) | (visits["id"] == 0)])
    assert table["estimate"].isna().groupby("method").all().loc[lambda each: each].index.tolist() == ["least squares"]
