"""Hazards that move, against plain NumPy: a product rule over the effects, and a fine rule over time."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from helpers import encode, quick
from scipy import stats
from scipy.interpolate import BSpline
from scipy.special import logsumexp
from statsmodels.duration.hazard_regression import PHReg

import jvtorch as jv
from jvtorch.analysis.simulation.values import at_values
from jvtorch.integrals.base import Quadrature
from jvtorch.integrals.points import integrator as analyses
from jvtorch.integrals.points import weighed
from jvtorch.joint.timeline import Hazards

SD, CORRELATION = np.array([0.6, 0.12, 0.4]), np.array([[1, 0.3, 0.4], [0.3, 1, 0.2], [0.4, 0.2, 1]])
MARKER = {"mean[Intercept]": 1.0, "mean[t]": 0.1, "log_variance[Intercept]": -0.3, "random_corr[b0,b1]": 0.3}
MARKER |= {"random_corr[b0,log_variance]": 0.4, "random_corr[b1,log_variance]": 0.2}
MARKER |= {f"random_sd[{name}]": sd for name, sd in zip(("b0", "b1", "log_variance"), SD, strict=True)}
WEIBULL = {"baseline[Intercept]": -2.5, "baseline[shape]": 1.3}
PLAIN = jv.JointModel("id", "y ~ t", random="t", time="t", effect_covariates="0", rounding=0)
SPLINE = "bs(t, knots=[2], degree=2, lower_bound=0, upper_bound=9)"
BEND = BSpline([0, 0, 0, 2, 9, 9, 9], [0, 0.4, -0.3, 0.8], 2)


@pytest.fixture(scope="module")
def visits():
    random = np.random.default_rng(1)
    people = pd.DataFrame({"id": range(40), "z": random.normal(size=40), "entry": random.uniform(0, 1.4, 40)})
    people = people.assign(end=random.uniform(3.2, 8, 40), status=np.arange(40) % 3, site=["a", "b"] * 20)
    people = people.assign(
        free=people["end"] - 0.7 * (people["status"] > 0), seen=people["end"].where(people["status"] > 0)
    )
    frame = people.merge(pd.DataFrame({"t": [0, 1.5, 3]}), how="cross")
    frame = frame.assign(
        y=random.normal(1, 0.8, 120), dose=random.integers(3, size=120), age=60 + 5 * frame["z"] + frame["t"]
    )
    frame = pd.concat([frame, frame.query("id > 9 and t == 3").assign(t=3.1, age=lambda rows: rows["age"] + 0.1)])
    return frame.assign(w=1 * (frame["status"] > 0))


def coefficients(prefix="", **values):
    names = {"value": "value(y)", "slope": "slope(y)", "average": "average(y)", "sd": "sd(y)", "by_z": "value(y):z"}
    names |= {"by_t": "value(y):t", "square": "I(value(y) ** 2)"}
    own = {f"outcome[{names.get(name, name)}]": value for name, value in values.items()} | WEIBULL
    return {prefix + name: value for name, value in own.items()}


def dose(s, t):
    return s.dose[np.searchsorted([0, 1.5, 3], t) - 1]


# The model's changes, the values, any further mean of the marker, and each cause's g. `s` is a subject.
CASES = {
    "value, slope and an interaction": (
        {"outcome": "Surv(end, w) ~ value(y) + slope(y) + value(y):z + log_variance"},
        coefficients(value=0.6, slope=2, by_z=0.2, log_variance=0.5),
        None,
        [lambda s, t: (s.b0 + s.b1 * t) * (0.6 + 0.2 * s.z) + 2 * s.b1 + 0.5 * s.u],
    ),
    "average and slope of a spline": (
        {"marker": f"y ~ {SPLINE}", "outcome": "Surv(end, w) ~ average(y) + slope(y)"},
        coefficients(average=0.7, slope=1.5) | {f"mean[{SPLINE}[{at}]]": BEND.c[at] for at in (1, 2, 3)},
        lambda s, t: BEND(t) - 0.1 * t,
        [
            lambda s, t: (
                0.7 * (s.b0 + (s.b1 - 0.1) * t / 2 + BEND.antiderivative()(t) / t) + 1.5 * (s.b1 - 0.1 + BEND(t, 1))
            )
        ],
    ),
    "a square, the clock and a moving sd": (
        {"variance": "t", "outcome": "Surv(end, w) ~ I(value(y) ** 2) + value(y):t + sd(y)"},
        coefficients(square=0.1, by_t=-0.05, sd=0.8) | {"log_variance[t]": 0.1},
        None,
        [lambda s, t: 0.1 * (s.b0 + s.b1 * t) ** 2 - 0.05 * t * (s.b0 + s.b1 * t) + 0.8 * np.exp((s.u + 0.1 * t) / 2)],
    ),
    "covariates that change": (
        {"marker": "y ~ t + age + dose", "outcome": "Surv(end, w) ~ value(y) + slope(y) + dose"},
        coefficients(value=0.6, slope=1, dose=-0.4) | {"mean[age]": 0.01, "mean[dose]": -0.3},
        lambda s, t: 0.01 * (s.age[0] + t) - 0.3 * dose(s, t + 1e-9),
        [
            lambda s, t: (
                0.6 * (s.b0 + s.b1 * t + 0.01 * (s.age[0] + t) - 0.3 * dose(s, t)) + s.b1 + 0.01 - 0.4 * dose(s, t)
            )
        ],
    ),
    "competing, with delayed entry": (
        {"outcome": {"a": "Surv(entry, end, status == 1) ~ value(y)", "b": "Surv(entry, end, status == 2) ~ sd + z"}},
        coefficients("a.", value=0.8) | coefficients("b.", z=0.3) | {"b.outcome[sd]": 0.9},
        None,
        [lambda s, t: 0.8 * (s.b0 + s.b1 * t), lambda s, t: 0.9 * np.exp(s.u / 2) + 0.3 * s.z + 0 * t],
    ),
    "an interval, in strata": (
        {"outcome": "Interval(free, seen) ~ value(y) + strata(site)"},
        {"outcome[value(y)]": 0.7}
        | {name.replace("[", "[a]["): value for name, value in WEIBULL.items()}
        | {"baseline[b][Intercept]": -2, "baseline[b][shape]": 0.8},
        None,
        [lambda s, t: 0.7 * (s.b0 + s.b1 * t) + (s.site == "b") * (0.5 + np.log(0.8 / 1.3) - 0.5 * np.log(t))],
    ),
}


class Subject:
    """One subject's rows, and its effects at each point of a rule over the population."""

    def __init__(self, rows, case):
        (changes, self.values, further, self.causes), first = CASES[case], rows.iloc[0]
        line, weights = np.polynomial.hermite_e.hermegauss(17)
        index = np.array(list(itertools.product(range(17), repeat=3)))
        effects = [1, 0.1, -0.3] + line[index] @ np.linalg.cholesky(CORRELATION * np.outer(SD, SD)).T
        (self.b0, self.b1, self.u), self.log_prior = effects.T[..., None], np.log(weights / weights.sum())[index].sum(1)
        self.z, self.site, self.dose, self.age = (
            first["z"],
            first["site"],
            rows["dose"].to_numpy(),
            rows["age"].to_numpy(),
        )
        self.first, self.formula, t = first, str(changes["outcome"]), rows["t"].to_numpy()
        mean = self.b0 + self.b1 * t + (further(self, t) if further else 0)
        sd = np.exp((self.u + self.values.get("log_variance[t]", 0) * t) / 2)
        self.log_marker = stats.norm.logpdf(rows["y"].to_numpy(), mean, sd).sum(1)

    def hazards(self, t):
        return np.array([np.exp(-2.5 + g(self, t)) * 1.3 * t**0.3 for g in self.causes])

    def cumulative(self, start, end):
        points, weights = np.polynomial.legendre.leggauss(20)
        edges = np.unique(np.clip([start, 1.5, 2, 3, end], start, end)) ** 0.25
        roots = np.concatenate([low + (high - low) * (points + 1) / 2 for low, high in itertools.pairwise(edges)])
        return self.hazards(roots**4).sum(0) @ (4 * roots**3 * np.outer(np.diff(edges), weights / 2).flatten())

    def log_likelihood(self):
        end, status = self.first["end"], min(self.first["status"], len(self.causes))
        outcome = -self.cumulative(0, end)
        if status and "Interval" in self.formula:
            outcome = np.log(np.exp(-self.cumulative(0, self.first["free"])) - np.exp(outcome) + 1e-300)
        elif status:
            outcome = outcome + np.log(self.hazards(np.array([end]))[status - 1, :, 0])
        selection = (
            logsumexp(self.log_prior - self.cumulative(0, self.first["entry"])) if "entry" in self.formula else 0
        )
        return logsumexp(self.log_prior + self.log_marker + outcome) - selection

    def incidences(self, since, by):
        weights, edges = (
            np.exp(self.log_prior + self.log_marker - self.cumulative(0, since)),
            np.linspace(since, by, 301),
        )
        masses = self.hazards((edges[1:] + edges[:-1]) / 2) * (by - since) / 300
        whole = masses.sum(0)
        return (masses / whole * np.exp(whole - whole.cumsum(1)) * -np.expm1(-whole)).sum(2) @ weights / weights.sum()


def at_truth(case, visits):
    changes, values, *_ = CASES[case]
    model, values = PLAIN.replace(**changes, baseline="weibull"), MARKER | values
    encoding, cohort = encode(model, visits)
    if "bs(" in changes.get("marker", ""):
        del values["mean[t]"]
    blueprint, population = at_values(encoding, cohort, values)
    return model, replace(blueprint, hazard_nodes=48, hazard_shape=0.8), cohort, population


@pytest.fixture
def many_points(monkeypatch):
    monkeypatch.setattr(weighed, "COUNTS", (4096,))
    monkeypatch.setattr(weighed, "ANCHORED_SHARE", 1)
    monkeypatch.setattr(analyses, "LEAST_POINTS", 0)


@pytest.mark.filterwarnings("ignore::jvtorch.DataWarning")
@pytest.mark.parametrize("case", CASES)
def test_the_likelihood_and_the_risks_equal_brute_force(case, visits, many_points):
    _, blueprint, cohort, population = at_truth(case, visits)
    subjects, few = [Subject(visits[visits["id"] == each], case) for each in range(4)], cohort.select(np.arange(40) < 4)
    integrator = blueprint.integrator(few)._replace(rule=Quadrature(True, 8, 512, True))
    found = integrator.map_likelihoods(lambda both, _: both, population)[:, 0]
    np.testing.assert_allclose(found, [each.log_likelihood() for each in subjects], atol=1e-3)

    window = {
        "value": torch.zeros(4).double(),
        "entry": torch.full([4], 3.5).double(),
        "time": torch.full([4], 7.0).double(),
    }
    asked = [each.observations._replace(**window, unseen=window["value"]) for each in few.outcomes]
    found = blueprint.integrator(few.with_observations(asked)).map_forecasts(
        lambda _, *causes: torch.cat([each.average(lambda risk, _: risk) for each in causes]).T, population
    )
    np.testing.assert_allclose(found, [each.incidences(3.5, 7) for each in subjects], atol=1e-3)


@pytest.mark.filterwarnings("ignore::jvtorch.DataWarning")
@pytest.mark.parametrize("case", CASES)
def test_the_readable_form_equals_brute_force_and_is_what_pyro_scores(case, visits):
    model, blueprint, cohort, population = at_truth(case, visits)
    subject, (timelines,) = Subject(visits[visits["id"] == 1], case), blueprint.timelines(cohort)
    point = torch.tensor([subject.b0[2000, 0], subject.b1[2000, 0] - 0.1 * ("spline" in case), subject.u[2000, 0]])
    point[2] += subject.values.get("log_variance[t]", 0) * visits["t"].mean()
    hazards = Hazards(blueprint.joint, population, point.repeat(40, 1), blueprint.traits(cohort))
    cumulative = hazards.cumulative(timelines.between(0 * timelines.first.time, timelines.first.time, 32))
    assert float(cumulative[1]) == pytest.approx(subject.cumulative(0, subject.first["end"])[2000], rel=1e-3)
    trace = pyro.poutine.trace(model.pyro_model(visits)[0]).get_trace()
    trace.compute_log_prob()
    assert trace.nodes["a.b.outcome" if "competing" in case else "outcome"]["log_prob"].shape == (40,)


def drug_cohort(subjects=900):
    """Start and stop rows. A drug halves the hazard from when it is started, and two sites have unlike baselines."""
    random = np.random.default_rng(3)
    people = pd.DataFrame(
        {"id": range(subjects), "z": random.normal(size=subjects), "site": ["a", "b"] * (subjects // 2)}
    )
    started, closing = random.integers(1, 8, subjects), random.uniform(3, 9, subjects)
    shape, reached = (
        np.where(people["site"] == "a", 0.8, 1.8),
        random.exponential(size=subjects) / np.exp(0.5 * people["z"] - 2.3),
    )
    time = np.where(reached < started**shape, reached, 2 * reached - started**shape) ** (1 / shape)
    rows = people.assign(end=np.minimum(time, closing), died=1 * (time < closing), started=started)
    rows = rows.merge(pd.DataFrame({"t": range(9)}), how="cross").query("t < end")
    rows = rows.assign(stop=np.minimum(rows["t"] + 1, rows["end"]), drug=1 * (rows["t"] >= rows["started"]))
    return rows.assign(w=rows["died"] * (rows["stop"] == rows["end"]), y=random.normal(size=len(rows)) + rows["id"] % 3)


def test_changing_covariates_and_strata_agree_with_cox_however_they_are_written():
    rows, terms = drug_cohort(), " ~ drug + z + strata(site)"
    cox = PHReg(rows["stop"], rows[["drug", "z"]], rows["w"], rows["t"] + 1e-9, strata=rows["site"]).fit()
    model = jv.JointModel("id", "y ~ 1", random="0", random_variance=False, time="t", outcome=f"Surv(end, died){terms}")
    table = quick(model, rows, method="ml").summary().loc[["outcome[drug]", "outcome[z]"]]
    assert (abs(table["mean"] - cox.params) < 0.2 * cox.bse).all()
    np.testing.assert_allclose(table["sd"], cox.bse, rtol=0.04)
    episodes = model.replace(outcome=f"Surv(start, stop, w){terms}")
    for frames in (
        [rows.assign(start=rows["t"])],
        [rows[["id", "t", "y"]], rows.drop(columns="y").rename(columns={"t": "start"})],
    ):
        pd.testing.assert_frame_equal(
            quick(episodes, *frames, method="ml").summary().loc[table.index], table, atol=1e-4
        )


def test_a_hazard_that_stands_still_has_the_closed_forms_likelihood():
    model, visits = (
        jv.examples.CASES["delayed_entry"].model.replace(random="1"),
        jv.examples.cohort("delayed_entry", 150),
    )
    fit = quick(model.replace(baseline="spline"), visits, method="ml")
    values = fit.summary()["mean"].to_dict()
    encoding, cohort = encode(
        fit.model.replace(outcome="Surv(entry, end, w) ~ y.b0 + y.log_variance + z", marker={"y": "y ~ t"}), visits
    )
    blueprint, population = at_values(
        encoding, cohort, {re.sub(r"^outcome\[(?!z)", "outcome[y.", key): at for key, at in values.items()}
    )
    found = replace(blueprint, hazard_nodes=48).integrator(cohort).map_likelihoods(lambda both, _: both, population)
    assert found.sum() == pytest.approx(fit.log_likelihood, abs=0.1)
