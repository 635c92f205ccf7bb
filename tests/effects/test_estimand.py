"""Covariates of the subject effects, and what `level` means, against plain NumPy."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from helpers import by_ml, drawn_effects, encode, posterior_of
from scipy import special, stats

import jvtorch as jv
from jvtorch.analysis.simulation.values import at_values
from jvtorch.integrals.integrand import Integrand
from jvtorch.integrals.quadrature import stretched_rule


def confounded(size, seed=0):
    """Age goes with the level and the log variance. The outcome's coefficients are 0.5, 1 and 0.7."""
    random = np.random.default_rng(seed)
    age, arm = random.normal(size=size), random.integers(0, 2, size)
    level, u = 0.6 * age + random.normal(0, 0.8, size), 0.5 * age + random.normal(0, 0.5, size)
    w = 1 * (random.logistic(size=size) < 0.5 * level + u + 0.7 * age)
    people = pd.DataFrame({"id": np.arange(size), "age": 60 + 10 * age, "arm": arm, "w": w, "own": level, "u": u})
    visits = people.merge(pd.DataFrame({"t": np.arange(8.0)}), how="cross")
    noise = np.exp(visits["u"] / 2) * random.normal(size=len(visits))
    return visits.assign(y=visits["own"] + 0.2 * visits["t"] + noise)


MODEL = jv.JointModel("id", "y ~ t", outcome="w ~ level + log_variance + age", time="t")


def assert_recovers(fit, truth, errors=3):
    found = fit.summary().loc[list(truth)]
    np.testing.assert_array_less((found["mean"] - pd.Series(truth)).abs(), errors * found["sd"])


@pytest.mark.parametrize("lacking", [0, 0.6])
def test_the_default_recovers_a_confounded_cohort_even_where_most_lack_the_covariate(lacking):
    visits = confounded(6000)
    fit = by_ml(MODEL, visits.assign(age=visits["age"].mask(visits["id"] < lacking * 6000)))
    truth = {"outcome[log_variance]": 1, "outcome[age]": 0.07, "outcome[level]": 0.5}
    truth |= {"effect_mean[b0][age]": 0.06, "effect_mean[log_variance][age]": 0.05}
    assert_recovers(fit, truth | {"random_sd[b0]": 0.8, "random_sd[log_variance]": 0.5})
    assert fit.result.data.subjects == 6000
    steps = fit.effects().eval("value - against")
    np.testing.assert_allclose(steps[["level", "log_variance"]], [1, 0.5**0.5], rtol=0.04)
    np.testing.assert_allclose(fit.icc(times=[0])["between"], 1, rtol=0.05)
    own = fit.subject_effects()["log_variance"]
    assert np.polyfit(own, visits.groupby("id")["u"].first(), 1) == pytest.approx([1, 0], abs=0.05)


def shift_names(visits, **arguments):
    names = posterior_of(MODEL.replace(**arguments), visits)[0].names
    return [name.removeprefix("effect_mean") for name in names if name.startswith("effect_mean")]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, ["[b0][age]", "[log_variance][age]"]),
        ({"effect_covariates": "0"}, []),
        ({"effect_covariates": "arm"}, ["[b0][arm]", "[log_variance][arm]"]),
        ({"marker": "y ~ t + age", "random": "t"}, ["[b1][age]", "[log_variance][age]"]),
        ({"marker": "y ~ t * age", "random": "t", "variance": "age"}, []),
        ({"marker": "y ~ t + rcs(age)", "variance": "t"}, ["[log_variance][age]"]),
        ({"marker": "y ~ t + I(age + t)"}, ["[log_variance][age]"]),
        ({"random_variance": False, "outcome": "w ~ level + level:arm"}, ["[b0][arm]"]),
        ({"outcome": "w ~ level + first(y) + baseline"}, []),
        ({"outcome": "w ~ level + offset(log(age))", "family": "poisson"}, []),
    ],
)
def test_which_pairs_get_a_coefficient(arguments, expected):
    visits = confounded(60)
    visits["baseline"] = visits.groupby("id")["y"].transform("last")
    assert shift_names(visits, **arguments) == expected


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("level", "known of a subject beforehand"),
        ("first(y)", "known of a subject beforehand"),
        ("w", "known of a subject beforehand"),
        ("t", "one value per subject"),
        ("baseline", "repeats the marker"),
        ("age + I(2 * age)", "collinear"),
    ],
)
def test_what_cannot_shift_the_effects_is_refused(formula, message):
    visits = confounded(60)
    with pytest.raises(jv.InputError, match=message):
        shift_names(visits.assign(baseline=visits.groupby("id")["y"].transform("first")), effect_covariates=formula)


VALUES = {"mean[Intercept]": 1, "mean[t]": 0.2, "mean[arm]": 1.5, "mean[t:arm]": -0.3, "mean[I(t ** 2)]": 0.05}
VALUES |= {"log_variance[Intercept]": -0.2, "random_sd[b0]": 0.8, "random_sd[b1]": 0.2, "random_sd[log_variance]": 0.5}
VALUES |= {"effect_mean[b0][age]": 0.06, "effect_mean[b1][age]": -0.01, "effect_mean[log_variance][age]": 0.04}
VALUES |= {"effect_mean[log_variance][arm]": -0.3}
VALUES |= {"outcome[Intercept]": -1, "outcome[level]": 0.5, "outcome[log_variance]": 0.8, "outcome[arm]": -0.4}


@pytest.mark.parametrize("curve", [0, -0.1])
@pytest.mark.parametrize("slope", ["t", "t:arm"])
@pytest.mark.parametrize("variance", ["1", "t"])
def test_the_integral_and_the_pyro_model_equal_brute_force(curve, slope, variance):
    visits = confounded(80).sample(frac=0.5, random_state=0)
    visits["age"] = visits["age"].mask(visits["id"].isin([1, 2, 4]))
    outcome = "w ~ level + log_variance + arm" + " + I(level ** 2)" * bool(curve)
    arguments = {"random": slope, "variance": variance, "correlate": "none", "effect_covariates": "age + arm"}
    model = MODEL.replace(marker="y ~ t * arm + I(t ** 2)", outcome=outcome, **arguments)
    values = VALUES | ({"outcome[I(level ** 2)]": curve} if curve else {})
    values |= {"log_variance[t]": 0.1} if variance == "t" else {}
    encoding, cohort = encode(model, visits)
    blueprint, population = at_values(encoding, cohort, values)
    few = cohort.select(np.arange(len(cohort.ids)) < 6)
    integrator = blueprint.integrator(few)
    integrand = Integrand(
        integrator.model.kind(60), integrator.model.coefficients(population), integrator.subjects.ready()
    )
    found = integrand.log_likelihood(stretched_rule(47, 4, torch.float64).place)[0]
    drawn = drawn_effects(integrator, population.repeat(60), 100, True)
    levels = blueprint.joint.latents(population, drawn, integrator.subjects.traits)[..., blueprint.joint.layout.level]

    people, times = visits.groupby("id").first(), visits["t"]
    root, centre = encoding.effect_covariates.root, people[["age", "arm"]].mean()
    moments = root @ root.T
    np.testing.assert_allclose(moments, people[["age", "arm"]].cov(ddof=0), rtol=0.05, atol=0.05)
    nodes, weights = np.polynomial.hermite_e.hermegauss(45)
    grid = np.stack(np.meshgrid(nodes, nodes, nodes, indexing="ij")).reshape(3, -1)
    log_weights = np.log(np.einsum("i,j,k", *[weights / weights.sum()] * 3)).flatten()
    for place, (subject, person) in enumerate(people[:6].iterrows()):
        arm, age, doubt = person["arm"], person["age"] - centre["age"], 0
        if np.isnan(age):
            age = moments[0, 1] / moments[1, 1] * (arm - centre["arm"])
            doubt = moments[0, 0] - moments[0, 1] ** 2 / moments[1, 1]
        by_age = np.array([0.06, -0.01, 0.04])
        factor = np.linalg.cholesky(np.diag([0.8, 0.2, 0.5]) ** 2 + doubt * np.outer(by_age, by_age))
        b0, b1, u = (by_age * age + [0, 0, -0.2 - 0.3 * (arm - centre["arm"])])[:, None] + factor @ grid

        def mean(t, b0=b0, b1=b1, arm=arm):
            return (
                1 + 0.2 * t + 1.5 * arm - 0.3 * t * arm + 0.05 * t**2 + b0 + b1 * t * (arm if slope == "t:arm" else 1)
            )

        level = sum(share * mean(t) for t, share in times.value_counts(normalize=True).items())
        tilt = values.get("log_variance[t]", 0)
        own_u = u + tilt * times.mean()
        linear = -1 + 0.5 * level + curve * level**2 + 0.8 * own_u - 0.4 * arm
        density = log_weights + special.log_expit(linear * (2 * person["w"] - 1))
        for t, y in visits.loc[visits["id"] == subject, ["t", "y"]].to_numpy():
            density += stats.norm.logpdf(y, mean(t), np.exp((u + tilt * t) / 2))
        assert float(found[place]) == pytest.approx(special.logsumexp(density), abs=5e-3)
        chance = special.softmax(density)
        assert float(levels[:, place].mean()) == pytest.approx(chance @ level, abs=0.03)
        assert float(drawn[:, place, -1].mean()) == pytest.approx(chance @ own_u, abs=0.03)


def test_the_full_pyro_model_draws_effects_around_each_subjects_own_mean():
    visits = confounded(3000)
    program, names = MODEL.pyro_model(visits.assign(age=visits["age"].mask(visits["id"] % 2 == 0)))
    position = torch.full([len(names)], 0.4, dtype=torch.float64)
    pyro.set_rng_seed(0)
    sites = pyro.poutine.trace(pyro.condition(program, {"position": position})).get_trace().nodes
    values, u = dict(zip(names, sites["parameters"]["value"].tolist(), strict=True)), sites["effects"]["value"][:, 1]
    age, slope = visits.groupby("id")["age"].first()[1::2], values["effect_mean[log_variance][age]"]
    assert np.polyfit(age, u[1::2], 1)[0] == pytest.approx(slope, abs=0.012)
    whole = np.hypot(values["random_sd[log_variance]"], slope * age.std())
    np.testing.assert_allclose(sites["effects"]["fn"].stddev[::2, 1], whole, rtol=1e-3)


@pytest.mark.parametrize(
    "marker", ["y ~ t + arm", "y ~ bs(t, df=4) * C(arm)", "y ~ dose * age + C(t)", "y ~ t + rcs(age + t)"]
)
def test_level_is_the_own_curve_averaged_over_the_cohorts_visits(marker):
    visits = confounded(120).sample(frac=0.7, random_state=0)
    visits["dose"] = np.random.default_rng(1).gamma(2, size=len(visits))
    visits["y"] += 3 * visits["arm"] + 0.1 * visits["t"] ** 2
    fit = by_ml(MODEL.replace(marker=marker, outcome=None), visits)
    encoding, effects = fit.result.blueprint.encoding, fit.subject_effects()
    drawn = fit.result.blueprint.joint.marker.mean(fit.result.population(50).mean).mean(0).numpy()
    for subject, person in visits.groupby("id").first()[:4].iterrows():
        own = encoding.fixed.matrix(visits.assign(arm=person["arm"], age=person["age"])).mean(0) @ drawn
        assert effects.loc[subject, "level"] == pytest.approx(own + effects.loc[subject, "b0"] - drawn[0], abs=1e-3)


def test_an_arm_that_acts_through_the_marker_alone_has_no_effect_of_its_own():
    visits = confounded(3000)
    visits["y"] += 3 * visits["arm"]
    level = visits["own"] + 3 * visits["arm"]
    visits["w"] = 1 * (np.random.default_rng(2).logistic(size=3000)[visits["id"]] < 0.5 * (level - 1.5))
    fit = by_ml(MODEL.replace(marker="y ~ t + arm", outcome="w ~ level + arm"), visits)
    assert_recovers(fit, {"outcome[arm]": 0, "outcome[level]": 0.5})
    assert fit.effects().eval("value - against")["level"] == pytest.approx(level.std(), rel=0.02)
    unseen = pd.DataFrame({"id": [0, 1, 2], "arm": [0, 1, np.nan], "t": 0.0, "y": np.nan})
    shares = visits.groupby("arm")["w"].mean()
    np.testing.assert_allclose(fit.predict(unseen)["risk"], [*shares, np.nan], atol=0.01)


def test_the_variance_is_spread_over_a_mixture_where_a_factor_shifts_it():
    visits = confounded(3000)
    visits["y"] = visits["own"] + (visits["y"] - visits["own"] - 0.2 * visits["t"]) * np.exp(1.5 * visits["arm"])
    fit = by_ml(MODEL.replace(outcome="w ~ level + sd + arm"), visits)
    sd = np.exp(visits["u"] / 2 + 1.5 * visits["arm"])
    row = fit.effects().loc["sd"]
    assert [row["against"], row["value"] - row["against"]] == pytest.approx([sd.mean(), sd.std()], rel=0.03)
    assert fit.effect_curve("sd").index[[0, -1]].tolist() == pytest.approx(
        sd.quantile([0.005, 0.995]).tolist(), rel=0.08
    )


def test_the_default_prior_is_free_of_units_and_of_the_time_origin():
    model = MODEL.replace(marker="y ~ t + age", random="t", outcome="w ~ level + b1 + log_variance + age")
    visits, spreads = confounded(100), []
    for frame, unit in ((visits, 1), (visits.assign(t=visits["t"] + 60, age=12 * visits["age"]), 12)):
        blueprint = posterior_of(model, frame)[0]
        draws = blueprint.joint.report(blueprint.prior().draw(4000, np.random.default_rng(0)))
        spreads.append(unit * pd.DataFrame(draws, columns=blueprint.names).filter(like="effect_mean").std())
    np.testing.assert_allclose(*spreads, rtol=1e-6)
    assert spreads[0]["effect_mean[log_variance][age]"] == pytest.approx(1 / visits["age"].std(), rel=0.05)


def test_a_separated_coefficient_gets_no_interval():
    visits = confounded(300)
    visits["site"] = np.where((visits["w"] == 0) & (visits["id"] % 8 == 0), "b", "a")
    with pytest.warns(jv.ConvergenceWarning, match="site"):
        fit = by_ml(MODEL.replace(outcome="w ~ level + site"), visits)
    effects = fit.effects()[["2.5%", "97.5%"]]
    assert effects.loc["site[b]"].isna().all()
    assert effects.loc["level"].notna().all()
    assert fit.predict(visits)["97.5%"].isna().all()


def test_coefficients_that_can_all_grow_together_get_no_interval():
    visits = pd.read_csv(Path(__file__).parents[1] / "formats/1/visits.csv")
    model = MODEL.replace(marker="y ~ bs(t, df=3) + sex", outcome="w ~ level + rcs(variance) + age + sex")
    with pytest.warns(jv.ConvergenceWarning, match="rises without end"):
        fit = by_ml(model.replace(effect_covariates="0"), visits)
    assert fit.summary().filter(like="outcome", axis=0)["sd"].isna().all()


def test_too_many_curves_in_the_coefficients_are_refused():
    squares = " + ".join(f"I(b{index} ** 2)" for index in range(6))
    with pytest.raises(jv.InputError, match="bends along 6"):
        by_ml(MODEL.replace(random="poly(t, 5)", outcome=f"w ~ {squares}"), confounded(100))
