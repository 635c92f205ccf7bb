"""Several markers and outcomes, and hazards that move, by every method and through every call."""

import weakref

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from helpers import encode, quick
from test_matrix import assert_finite, few_draws  # noqa: F401

import jvtorch as jv
from jvtorch.analysis.checks import predictive
from jvtorch.fitting import hazard_nodes, preparing, run, timelines
from jvtorch.runtime.tensors import list_tensors

TWO = {"y": "y ~ t", "x": "log(x) ~ t + z"}
CAUSES = {"a": "Surv(end, status == 1) ~ value(y) + log_variance", "b": "Surv(end, status == 2) ~ slope(y) + z"}
MODELS = {
    "competing": {"outcome": CAUSES, "random": "t"},
    "entry, strata, a changing covariate": {
        "outcome": "Surv(entry, end, w) ~ rcs(average(y)) + sd(y) + dose + strata(site)"
    },
    "interval": {"outcome": "Interval(free, seen) ~ value(y) * z", "distribution": "student_t", "baseline": "weibull"},
    "start and stop rows": {"outcome": "Surv(t, stop, last) ~ b0 + dose", "random_variance": False},
    "two markers, nominal": {
        "marker": TWO,
        "outcome": "status ~ y.level + x.sd + z",
        "family": "nominal",
        "residual": {"y": "ar1"},
        "transform": {"x": "spline"},
    },
    "dropout beside others": {
        "marker": TWO,
        "outcome": {
            "out": "Surv(end, w) ~ value(x) + y.sd",
            "ill": "ill ~ y.b0 + x.variance",
            "n": "status ~ x.b0 + z",
        },
        "family": {"n": "poisson"},
        "limits": {"y": (None, 5)},
    },
    "markers alone": {
        "marker": {"y": "y ~ t", "r": "rating ~ 1"},
        "distribution": {"r": "ordinal"},
        "random_variance": {"r": False},
        "between_variance": {"y": "z"},
    },
    "no effects": {"outcome": "Surv(end, w) ~ dose + strata(site)", "random": "0", "random_variance": False},
}


@pytest.fixture(scope="module")
def visits():
    frame, random = jv.examples.cohort("survival", 70, seed=1).query("t < end"), np.random.default_rng(0)
    own = random.normal(size=70)[frame["id"]]
    frame = frame.assign(x=np.exp(own + 0.5 * random.normal(size=len(frame))), dose=random.integers(3, size=len(frame)))
    frame = frame.assign(
        status=frame["w"] * (1 + frame["id"] % 2),
        site=np.where(frame["id"] % 3, "a", "b"),
        ill=1 * (own > 0.3 * frame["z"]),
    )
    frame = frame.assign(
        free=frame["end"] * (1 - 0.2 * frame["w"]),
        seen=frame["end"].where(frame["w"] > 0),
        entry=frame["end"] / 4 * (frame["id"] % 2),
    )
    frame = frame.assign(
        stop=frame.groupby("id")["t"].shift(-1).fillna(frame["end"]), rating=np.log(frame["x"]).round().clip(-2, 2)
    )
    return frame.assign(
        last=frame["w"] * (frame["stop"] == frame["end"]), x=frame["x"].mask(random.random(len(frame)) < 0.1)
    )


@pytest.mark.parametrize("method", ["hmc", "svi", pytest.param("ml", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODELS)
def test_every_call_works(name, method, visits, few_draws, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(hazard_nodes, "COUNTS", (6,))
    model = jv.JointModel("id", "y ~ t", time="t").replace(**MODELS[name])
    with pytest.raises(jv.Stopped):
        quick(model, visits, method=method, checkpoint=tmp_path / "run.jvt", max_time=0)
    fit = quick(model, visits, method=method, checkpoint=tmp_path / "run.jvt", draws=None if method == "hmc" else 80)
    assert_finite(fit.draws)
    assert fit.summary().index[-1] in str(fit)
    fit.save(tmp_path / "fit.jvt")
    loaded, few = (
        jv.load(tmp_path / "fit.jvt"),
        visits[visits["id"] < 4].drop(columns=["w", "end", "status", "stop", "seen"]),
    )
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())
    batch, maximum = fit.predict(few, times=[2, 5]), fit.result.maximum
    # So few subjects can separate an outcome, and then ML gives a risk no interval.
    assert_finite(batch.filter(regex=r"marker|risk(\[\d\])?$") if maximum and maximum.undetermined else batch)
    pd.testing.assert_frame_equal(loaded.predict(few[few["id"] == 2], times=[2, 5]), batch.loc[[2]], rtol=1e-8)
    if method != "hmc":
        return
    # The rest sees only draws, and so cannot tell the methods apart.
    assert "Priors" in str(model)
    simulated = loaded.simulate(visits, seed=1)
    assert not simulated["y"].equals(visits["y"])
    assert_finite(model.describe(simulated).iloc[:, -1:])
    fit = jv.load(tmp_path / "fit.jvt", visits)
    for table in (fit.subject_effects(), fit.fitted(), fit.icc(), fit.within_covariance(), fit.loo().iloc[:, :2]):
        assert_finite(table)
    assert fit.check()["passed"].notna().mean() > 0.9
    assert len(model.check_priors(visits)) >= 3
    assert pyro.poutine.trace(model.pyro_model(visits)[0]).get_trace().log_prob_sum() < 0
    if fit.result.outcomes:
        assert_finite(loaded.predict(few))
        assert_finite(loaded.effects()[["2.5%", "97.5%"]])
        assert jv.plots.risk_history(loaded, few).axes
        assert jv.plots.forest(loaded).axes
    if model.specification.has_follow_up:
        assert jv.plots.survival(loaded, few[few["id"] == 2]).axes
    for individuals in (False, True):
        fit.report(tmp_path / "report.html", individuals=individuals)
    assert "Covariance within a subject" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", ["entry, strata, a changing covariate", "interval"])
def test_events_are_the_same_when_drawn_a_block_of_subjects_at_a_time(name, visits, hurried, monkeypatch):
    def drawn():
        fresh = jv.Fit(fit.result, fit.cohort, fit.model)
        return fresh.simulate(visits, seed=1), fresh.check()

    monkeypatch.setattr(predictive, "REPLICATES", 12)
    fit = quick(jv.JointModel("id", "y ~ t", time="t").replace(**MODELS[name]), visits, draws=8)
    whole = drawn()
    monkeypatch.setattr(timelines, "BLOCK_SUBJECTS", 9)
    for found, expected in zip(drawn(), whole, strict=True):
        pd.testing.assert_frame_equal(found, expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["competing", "entry, strata, a changing covariate", "interval"])
def test_follow_up_is_the_same_when_laid_out_a_block_of_subjects_at_a_time(name, visits, monkeypatch):
    encoding, cohort = encode(jv.JointModel("id", "y ~ t", time="t").replace(**MODELS[name]), visits)
    blueprint, whole, _ = preparing.prepare(encoding, cohort)
    monkeypatch.setattr(timelines, "BLOCK_SUBJECTS", 3)
    found = blueprint.integrator(cohort)
    torch.testing.assert_close(*(list_tensors(each.subjects.follow_ups) for each in (found, whole)))


def test_a_cohort_that_is_rehearsed_on_a_sample_is_searched_once_and_ends_at_the_same_maximum(visits, monkeypatch):
    def search(*arguments):
        searches.append(1)
        return plain(*arguments)

    model = jv.JointModel("id", "y ~ t", outcome="Surv(end, w) ~ value(y)", time="t", baseline="weibull")
    model, searches, plain = model.replace(random_variance=False), [], run._search
    monkeypatch.setattr(hazard_nodes, "COUNTS", (24,))
    monkeypatch.setattr(run, "_search", search)
    expected = quick(model, visits, method="ml").summary()
    assert len(searches) == 2
    monkeypatch.setattr(preparing, "REHEARSED_FROM", 0)
    monkeypatch.setattr(preparing, "REHEARSED", 35)
    found = quick(model, visits, method="ml").summary()
    assert len(searches) == 3
    assert ((found.iloc[:, 0] - expected.iloc[:, 0]).abs() < 0.05 * expected.iloc[:, 1]).all()


def test_a_fit_that_needs_more_nodes_first_lets_go_of_its_subjects(visits, hurried, monkeypatch):
    def search(posterior, *others):
        held.append([each() is not None for each in rows])
        rows.append(weakref.ref(posterior.likelihood.chunks.subjects.follow_ups[0].free.rows.log_weight))
        return plain(posterior, *others)

    held, rows, plain = [], [], run._search
    monkeypatch.setattr(hazard_nodes, "COUNTS", (7,))
    monkeypatch.setattr(run, "_search", search)
    quick(jv.JointModel("id", "y ~ t", time="t").replace(**MODELS["competing"]), visits, method="svi")
    assert held == [[], [False]]
