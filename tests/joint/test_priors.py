import numpy as np
import pytest
import torch
from helpers import MODEL, posterior_of, quick
from scipy import stats

import jvtorch as jv
from jvtorch.inference.mode import Search, find_mode

LINEAR = {
    "mean": "normal(1, 3)",
    "mean[t]": "student_t(4, -1, 2)",
    "log_variance": "normal(0.5, 2)",
    "outcome": "normal(0, 4)",
}
LINEAR["effect_mean"] = "student_t(6, 0.1, 0.5)"


def linear_density(values):
    total = stats.t.logpdf(values["mean[t]"], 4, -1, 2) + stats.norm.logpdf(values["log_variance[Intercept]"], 0.5, 2)
    total += sum(stats.norm.logpdf(values[name], 1, 3) for name in ("mean[Intercept]", "mean[sex[T.male]]"))
    total += sum(stats.t.logpdf(value, 6, 0.1, 0.5) for name, value in values.items() if name.startswith("effect_mean"))
    return total + sum(stats.norm.logpdf(value, 0, 4) for name, value in values.items() if name.startswith("outcome"))


def matrices(values, effects):
    sd = np.array([values[f"random_sd[{name}]"] for name in effects])
    upper = np.array([[values.get(f"random_corr[{a},{b}]", 0) for b in effects] for a in effects])
    return sd, upper + upper.T + np.eye(len(effects))


def wishart_density(values, effects, freedom):
    sd, correlation = matrices(values, effects)
    jacobian = len(effects) * np.log(sd).sum()
    return stats.invwishart.logpdf(correlation * np.outer(sd, sd), freedom, 0.1 * np.eye(len(effects))) + jacobian


def gamma_precision_density(sd):
    return stats.gamma.logpdf(sd**-2, 2, scale=1 / 0.5) - 3 * np.log(sd)


ALL = ["b0", "b1", "log_variance"]
COVARIANCES = {
    "lkj": (
        "all",
        {"random_sd": "half_student_t(5, 2)", "random_sd[b1]": "normal(0.4, 0.2)", "random_corr": "lkj(3)"},
        lambda values: (
            stats.t.logpdf(matrices(values, ALL)[0][::2], 5, 0, 2).sum()
            + stats.norm.logpdf(values["random_sd[b1]"], 0.4, 0.2)
            + 2 * np.linalg.slogdet(matrices(values, ALL)[1])[1]
        ),
    ),
    "the paper's": (
        "coefficients",
        {"covariance": "inverse_wishart(3, 0.1)", "random_sd[log_variance]": "gamma_precision(2, 0.5)"},
        lambda values: wishart_density(values, ALL[:2], 3) + gamma_precision_density(values["random_sd[log_variance]"]),
    ),
    "wishart on all": (
        "all",
        {"covariance": "inverse_wishart(4.5, 0.1)"},
        lambda values: wishart_density(values, ALL, 4.5),
    ),
    "independent": (
        "none",
        {"random_sd": "half_normal(2)", "random_sd[b0]": "gamma_precision(2, 0.5)"},
        lambda values: (
            stats.norm.logpdf(matrices(values, ALL)[0][1:], 0, 2).sum()
            + gamma_precision_density(values["random_sd[b0]"])
        ),
    ),
}


@pytest.mark.parametrize("name", COVARIANCES)
def test_priors_are_scipys_densities_in_the_users_units(name, small):
    correlate, priors, density = COVARIANCES[name]
    blueprint, _, start = posterior_of(MODEL.replace(correlate=correlate, priors=LINEAR | priors), small)
    joint, gaps = blueprint.joint, []
    for position in start + 0.4 * torch.from_numpy(np.random.default_rng(0).normal(size=(5, len(start)))):
        population, log_jacobian = joint.constrain(position[None])
        values = dict(zip(blueprint.names, joint.report(population)[0].tolist(), strict=True))
        jacobian = torch.autograd.functional.jacobian(
            lambda each: joint.report(joint.constrain(each[None])[0])[0], position
        )
        expected = linear_density(values) + density(values) + float(torch.linalg.slogdet(jacobian)[1])
        gaps.append(float(blueprint.prior().log_density(population) + log_jacobian) - expected)
        torch.testing.assert_close(joint.restore(joint.report(population)), population)
    assert np.ptp(gaps) < 1e-6


def prior_draws(model, visits):
    blueprint = posterior_of(model, visits)[0]
    values = blueprint.joint.report(blueprint.prior().draw(20_000, np.random.default_rng(0)))
    return dict(zip(blueprint.names, values.T.numpy(), strict=True))


def test_prior_draws_have_the_stated_margins(small):
    priors = COVARIANCES["lkj"][1] | {"outcome[variance]": "normal(1, 0.1)", "mean[t]": "student_t(4, -1, 2)"}
    lkj = prior_draws(MODEL.replace(correlate="all", priors=priors), small)
    wishart = prior_draws(MODEL.replace(priors=COVARIANCES["the paper's"][1]), small)
    apart = prior_draws(MODEL.replace(correlate="none"), small)
    margins = [
        (apart["random_sd[log_variance]"], stats.halfnorm()),
        (lkj["outcome[variance]"], stats.norm(1, 0.1)),
        (lkj["mean[t]"], stats.t(4, -1, 2)),
        (lkj["random_sd[b1]"], stats.truncnorm(-2, np.inf, 0.4, 0.2)),
        *((lkj[name], stats.beta(3.5, 3.5, -1, 2)) for name in lkj if name.startswith("random_corr")),
        *((wishart[f"random_sd[{name}]"] ** 2, stats.invgamma(1, scale=0.05)) for name in ("b0", "b1")),
        (wishart["random_sd[log_variance]"] ** -2, stats.gamma(2, scale=2)),
    ]
    assert min(stats.kstest(draws, law.cdf).pvalue for draws, law in margins) > 0.001


def test_the_default_prior_on_a_lone_latent_term_is_one_per_sd(paper):
    blueprint = posterior_of(jv.JointModel("id", "y ~ t", random="t", outcome="w ~ b1"), paper)[0]
    slopes = blueprint.joint.report(blueprint.prior().draw(20_000, np.random.default_rng(0)))[:, -1]
    assert float(slopes.std()) * 0.12**0.5 == pytest.approx(1, abs=0.08)


CHANGES = {
    "mmHg to kPa": {"y": lambda y: y * 0.1333},
    "years to days since 1970": {"t": lambda t: 365.25 * t + 19_000},
    "a shifted marker": {"y": lambda y: y - 1000},
    "a covariate in other units": {"age": lambda age: 1e6 - 12 * age},
    "extreme units": {"y": lambda y: y * 1e9, "t": lambda t: t * 1e-6},
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("height", "covariates"), [("b0", "0"), ("level", None)])
def test_the_default_posterior_is_free_of_units(change, height, covariates):
    """Working units are the same, up to signs and a rotation, so the posterior's mode and its volume are too."""
    visits = jv.examples.hrs_like(120, seed=1).assign(age=lambda each: each.groupby("id")["age"].transform("min"))
    model = jv.JointModel(
        "id",
        "y ~ t + I(t ** 2) + age",
        random="I(t ** 2) + t",
        outcome=f"w ~ {height} + b1 + b2 + rcs(variance) + age * log_variance",
        effect_covariates=covariates,
    )
    changed = visits.assign(**{name: function(visits[name]) for name, function in CHANGES[change].items()})
    found = []
    for data in (visits, changed):
        _, posterior, start = posterior_of(model, data)
        posterior.likelihood.use_rung(5)
        mode = find_mode(posterior, start, search=Search(tolerance=1e-3))
        (block, coefficients), (_, covariance), _, (_, outcome) = posterior.joint.split(mode.approximation.centre.abs())
        mean, log_variance, shift = coefficients.split(block.sizes)
        marker = [*mean, *log_variance, shift.norm(), *covariance]
        volume = mode.log_mass - mode.log_density
        found.append([mode.log_density + len(data) * np.log(data["y"].std()), volume, *marker, outcome.norm()])
    np.testing.assert_allclose(found[0], found[1], atol=0.02)


def test_estimates_change_only_by_the_units(paper, paper_fit):
    days = paper.assign(y=paper["y"] * 0.1333 + 10, t=paper["t"] * 365.25)
    factors = {
        "mean[t]": 0.1333 / 365.25,
        "random_sd[b0]": 0.1333,
        "random_sd[log_variance]": 1,
        "random_corr[b0,b1]": 1,
    }
    factors |= {"outcome[b0]": 1 / 0.1333, "outcome[b1]": 365.25 / 0.1333, "outcome[variance]": 0.1333**-2}
    before, after = paper_fit.summary(), quick(jv.examples.PAPER_MODEL, days).summary()
    for name, factor in factors.items():
        assert after.loc[name, "mean"] / factor == pytest.approx(
            before.loc[name, "mean"], abs=6 * before.loc[name, "mcse_mean"]
        )
        assert after.loc[name, "sd"] / factor == pytest.approx(before.loc[name, "sd"], rel=0.12)


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"outcom": "normal(0, 1)"}, "Did you mean 'outcome'"),
        ({"outcome[varience]": "normal(0, 1)"}, r"Did you mean 'outcome\[variance\]'"),
        ({"outcome": "norml(0, 1)"}, "Did you mean 'normal'"),
        ({"outcome": "normal(0)"}, r"write normal\(m, sd\)"),
        ({"outcome": "normal(0, -1)"}, "sd must be finite and positive"),
        ({"outcome": 3}, "must be text"),
        ({"outcome": "lkj(2)"}, "cannot have a lkj prior"),
        ({"covariance": "inverse_wishart(1, 0.1)"}, "improper"),
        ({"covariance": "inverse_wishart(3, 0.1)", "random_sd[b0]": "half_normal(1)"}, "already covers"),
    ],
)
def test_bad_priors_are_refused(priors, message, small):
    with pytest.raises(jv.InputError, match=message):
        quick(MODEL.replace(priors=priors), small)


def test_a_printed_model_shows_its_equations_and_every_prior():
    text = repr(MODEL.replace(correlate="all", priors={"outcome[b1]": "normal(0, 3)"}))
    for part in ("logit P(w) = 1 + b0 + b1 + variance + age", "coefficient of t", "normal(0, 3)", "lkj(2) (default)"):
        assert part in text
    assert text.count("(default)") == 7
