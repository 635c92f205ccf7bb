"""Each option of the marker against a likelihood written with SciPy alone, and integrated by brute force."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from helpers import drawn_effects, encode
from scipy import integrate, special, stats

from jvtorch.analysis.simulation.values import at_values
from jvtorch.density.pyro_models import sample_subjects
from jvtorch.examples import MARKER_CASES, Case, design
from jvtorch.markers.contaminated import ContaminatedMarker
from jvtorch.markers.student_t import StudentMarker
from jvtorch.parameters.normal_tail import log_normal_cdf


def vary(name, values=(), without=(), **arguments):
    model, old = MARKER_CASES[name]
    return Case(model.replace(**arguments), {key: old[key] for key in old if key not in without} | dict(values))


CURVE = {name: value for name, value in MARKER_CASES["transform"].values.items() if name.startswith("transform")}
CASES = MARKER_CASES | {
    "t, transform, limits": vary("student_t_limits", CURVE, transform="spline"),
    "contaminated, limits": vary("contaminated", limits=(2, 5)),
    "t, inertia": vary("inertia", {"marker_df": 5, "residual_corr": -0.3}, distribution="student_t"),
    "slope, ar1": vary("variance_slope", {"residual_corr": 0.4, "random_corr[log_variance,u1]": 0.5}, residual="ar1"),
    "inertia alone": vary(
        "inertia",
        {"random_corr[b0,inertia]": 0.4},
        ["random_sd[log_variance]", "random_corr[b0,log_variance]", "outcome[log_variance]"],
        random_variance=False,
        outcome="w ~ b0 + z + inertia",
    ),
    "between, level": vary(
        "between_variance", {"outcome[level]": 0.5}, ["outcome[b0]"], outcome="w ~ level + log_variance + z"
    ),
}


def transformed(values, y):
    """The curve and its slope, by numerical integration."""
    knots, slopes = [1, 3, 4, 7], np.cumprod([1, *(values[name] for name in CURVE)])

    def rise(end):
        return integrate.quad(np.interp, 3, end, (knots, slopes), points=knots)[0]

    return np.array([3 + 4 * rise(each) / rise(7) for each in y]), 4 * np.interp(y, knots, slopes) / rise(7)


def noise_of(values):
    if "marker_stray[share]" in values:
        share, ratio = values["marker_stray[share]"], values["marker_stray[ratio]"]
        return stats.Mixture([stats.Normal(), stats.Normal(sigma=ratio)], weights=[1 - share, share])
    return stats.t(values["marker_df"]) if "marker_df" in values else stats.norm


def log_joint(case, everyone, rows, effects):
    """Of one subject's marker and outcome, given a table of its effects."""
    (model, values), t, y, z = (
        (case.model.specification, case.values),
        rows["t"].to_numpy(),
        rows["y"].to_numpy(),
        rows["z"].iloc[0],
    )
    own = {name: column.to_numpy()[:, None] for name, column in effects.items()}

    def curve(t):
        deviation = own["b0"] - 4 + (own.get("b1", -0.1) + 0.1) * t
        spread = sum(
            values.get(f"log_between_variance[{name}]", 0) * (at - everyone[name].mean())
            for name, at in (("z", z), ("t", t))
        )
        return 4 - 0.1 * t + np.exp(spread / 2) * deviation

    log_variance = own.get("log_variance", -0.7) + own.get("u1", 0) * (t - everyone["t"].mean())
    sd, noise = np.exp(log_variance / 2), noise_of(values)
    seen, slope = transformed(values, y) if model.transform else (y, 1)
    score = (seen - curve(t)) / sd
    if model.residual == "ar1":
        inertia = np.tanh(own["inertia"]) if model.random_inertia else np.array([[values["residual_corr"]]])
        carried = np.pad(inertia ** np.diff(t), ((0, 0), (1, 0)))
        score, sd = (score - carried * np.roll(score, 1, 1)) / np.sqrt(1 - carried**2), sd * np.sqrt(1 - carried**2)
    visits = noise.logpdf(score) + np.log(slope / sd)
    if model.limits:
        low, high = model.limits
        visits = np.where(y >= high, noise.logcdf(-score), np.where(y <= (low or -np.inf), noise.logcdf(score), visits))
    if model.distribution == "ordinal":
        cuts = np.array([-np.inf, *(value for name, value in values.items() if "cutpoint" in name), np.inf])
        above, below = (noise.cdf((cuts[y.astype(int) - less] - curve(t)) / sd) for less in (0, 1))
        visits = np.log(above - below + 1e-300)
    times = everyone["t"].value_counts(normalize=True)
    terms = own | {"Intercept": 1, "z": z, "inertia": np.tanh(own.get("inertia", 0))}
    terms["level"] = curve(times.index.to_numpy()) @ times.to_numpy()[:, None]
    linear = sum(values.get(f"outcome[{name}]", 0) * term for name, term in terms.items())
    return visits.sum(1) + special.log_expit((2 * rows["w"].iloc[0] - 1) * linear[:, 0])


def grid(values, names, average_time):
    """Effects on an even grid, and the log of the population's mass at each."""
    centre = {
        "b0": 4,
        "b1": -0.1,
        "log_variance": -0.7,
        "u1": 0.1,
        "inertia": np.arctanh(values.get("residual_corr", 0)),
    }
    centre["log_variance"] += values.get("log_variance[t]", 0) * average_time
    correlation = np.array(
        [
            [values.get(f"random_corr[{a},{b}]", values.get(f"random_corr[{b},{a}]", a == b)) for a in names]
            for b in names
        ],
        float,
    )
    lines = [np.linspace(-6, 6, 91 if name[0] == "b" else 25) for name in names]
    scores = np.stack(np.meshgrid(*lines), -1).reshape(-1, len(names))
    effects = scores @ np.linalg.cholesky(correlation).T * [values[f"random_sd[{name}]"] for name in names]
    return pd.DataFrame(effects + [centre[name] for name in names], columns=names), special.log_softmax(
        -0.5 * (scores**2).sum(1)
    )


@pytest.mark.parametrize("name", CASES)
def test_the_integral_the_effects_and_the_pyro_model_equal_scipys(name):
    model, values = case = CASES[name]
    visits = model.simulate(design(150, 2), values, seed=2)
    encoding, everyone = encode(model, visits)
    blueprint, population = at_values(encoding, everyone, values)
    chosen = np.unique([0, visits.loc[visits["y"].idxmax(), "id"], visits.loc[visits["y"].idxmin(), "id"]])
    few, names = everyone.select(np.isin(np.arange(150), chosen)), blueprint.joint.layout.names
    integrator = blueprint.integrator(few)
    found = integrator.map_likelihoods(lambda joint, marker: joint, population)[:, 0]
    drawn = drawn_effects(integrator, population.repeat(100), 50, True)
    effects, log_mass = grid(values, names, visits["t"].mean())
    for place, subject in enumerate(chosen):
        given = log_joint(case, visits, visits[visits["id"] == subject], effects)
        assert found[place] == pytest.approx(special.logsumexp(given + log_mass), abs=0.025)
        weights = special.softmax(given + log_mass)
        mean = weights @ effects.to_numpy()
        sd, own = np.sqrt(weights @ (effects.to_numpy() - mean) ** 2), drawn[:, place, : len(names)].numpy()
        np.testing.assert_allclose((own.mean(0) - mean) / sd, 0, atol=0.06)
        np.testing.assert_allclose(own.std(0) / sd, 1, atol=0.06)

        some, (padded,) = np.argsort(weights)[-2000::100], blueprint.padded(few, [torch.tensor([place])])
        at = {"effects": torch.tensor(effects.to_numpy()[some])[:, None]}
        trace = pyro.poutine.trace(pyro.condition(sample_subjects, at)).get_trace(blueprint.joint, population, padded)
        trace.compute_log_prob()
        stated = trace.nodes["marker"]["log_prob"] + trace.nodes["outcome"]["log_prob"]
        np.testing.assert_allclose(stated[:, 0], given[some], atol=1e-3)


@pytest.mark.parametrize(("freedom", "tolerance"), [(2.1, 6e-3), (3, 8e-4), (5, 1e-4), (200, 1e-8)])
def test_the_ts_tail_equals_scipys(freedom, tolerance):
    scores, own = torch.linspace(-4, 4, 81, dtype=torch.float64), torch.tensor([0, freedom], dtype=torch.float64)
    found = log_normal_cdf(StudentMarker.normal_score(scores, own))
    np.testing.assert_allclose(found, stats.t.logcdf(scores, freedom), atol=tolerance)


def test_the_contaminated_normals_quantiles_equal_scipys():
    own, noise = torch.tensor([0, 0.02, 1 / 8], dtype=torch.float64), noise_of(MARKER_CASES["contaminated"].values)
    levels = torch.tensor([1e-4, 0.02, 0.5, 0.7, 0.995], dtype=torch.float64)
    scores = ContaminatedMarker.quantile(levels, own)
    np.testing.assert_allclose(noise.cdf(scores.numpy()), levels, rtol=1e-8)
    np.testing.assert_allclose(ContaminatedMarker.normal_score(scores, own), stats.norm.ppf(levels), atol=1e-8)


@pytest.mark.parametrize("name", ["student_t", "contaminated", "ratings", "transform", "limits"])
def test_simulated_markers_follow_the_stated_distribution(name):
    model, values = MARKER_CASES[name]
    values = {key: value for key, value in values.items() if not key.startswith(("random", "outcome"))}
    y = model.replace(random="0", random_variance=False, outcome=None).simulate(
        design(900), values | {"mean[t]": 0}, seed=1
    )["y"]
    at = np.array([2, 3, 4, 4.9])
    cuts = {"ratings": [2.5, 3.2, 4.1, 4.1], "transform": transformed(CURVE, at)[0]}.get(name, at)
    expected = noise_of(values).cdf((np.array(cuts) - 4) / np.exp(-0.35))
    np.testing.assert_allclose((y.to_numpy()[:, None] <= at).mean(0), expected, atol=0.02)
