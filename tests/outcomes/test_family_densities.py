"""Each family and structure against brute-force integration of the full Pyro model, and against another sampler."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from family_references import reference_model
from helpers import assert_matches, drawn_effects, encode, posterior_of, quick
from scipy import integrate, special, stats

import jvtorch as jv
from jvtorch.analysis.simulation.values import at_values
from jvtorch.density.pyro_models import outcome_distribution, sample_subjects
from jvtorch.examples import CASES, Case, cohort
from jvtorch.integrals.base import Quadrature
from jvtorch.integrals.integrand import Integrand
from jvtorch.integrals.quadrature import stretched_rule
from jvtorch.outcomes.binary import Probit
from jvtorch.outcomes.cloglog import ComplementaryLogLog
from jvtorch.outcomes.counts import NegativeBinomial, Poisson
from jvtorch.outcomes.observations import Observations
from jvtorch.outcomes.ordinal import Ordinal
from jvtorch.outcomes.survival.family import Survival
from jvtorch.parameters.normal_rules import normal_rule

REFERENCES = Path(__file__).parents[1] / "references"


def vary(name, values, without=(), **arguments):
    model, old = CASES[name]
    return Case(model.replace(**arguments), {key: each for key, each in old.items() if key not in without} | values)


INTEGRALS = {name: (name, case) for name, case in CASES.items() if name not in ("binary", "survival")} | {
    "spline baseline": (
        "survival",
        vary("survival", {f"baseline[shape{n}]": 1 + 0.4 * (-1) ** n for n in range(1, 5)}, ["baseline[shape]"]),
    ),
    "spline in b0, for a count": (
        "poisson",
        vary(
            "poisson",
            {"outcome[b0']": -0.1, "outcome[b1]": 1},
            family="poisson",
            outcome=("w ~ rcs(b0, knots=[3, 4, 5]) + b1 + log_variance + z + offset(log(years))"),
        ),
    ),
    "square of b1, and a ratio": (
        "gaussian",
        vary(
            "gaussian",
            {"outcome[I(b1 ** 2)]": 2, "outcome[I(level / (1 + sd))]": 0.4},
            outcome="w ~ b0 + log_variance + z + I(b1 ** 2) + I(level / (1 + sd))",
        ),
    ),
    "cloglog": ("binary", vary("binary", {}, family="cloglog")),
    "cloglog, steep": ("binary", vary("binary", {"outcome[b0]": 2, "outcome[Intercept]": -8}, family="cloglog")),
    "ar1 with variance covariates": ("ar1", vary("ar1", {"log_variance[t]": 0.2}, variance="t")),
}


def brute_force(blueprint, cohort, population, subject):
    """An even grid over the effects that vary, and the log of the full model's density times each cell's volume."""
    joint, (padded,) = blueprint.joint, blueprint.padded(cohort, [torch.tensor([subject])])
    lines = [torch.linspace(-6, 6, 91, dtype=torch.float64)] * joint.layout.terms
    lines += (
        [torch.linspace(-6, 6, 29, dtype=torch.float64)] if joint.layout.random_variance else [torch.zeros(1).double()]
    )
    factor = joint.effects.basis @ population.scale_tril[0]
    effects = joint.centre(population)[0] + torch.cartesian_prod(*lines).view(-1, joint.layout.size) @ factor.T
    volume = factor[: joint.layout.varying, : joint.layout.varying].det().abs() * np.prod(
        [float(each[1] - each[0]) for each in lines[: joint.layout.varying]]
    )
    conditioned = pyro.condition(sample_subjects, {"effects": effects[:, None, : joint.layout.varying]})
    trace = pyro.poutine.trace(conditioned).get_trace(joint, population, padded)
    trace.compute_log_prob()
    sites = {name: site["log_prob"] for name, site in trace.nodes.items() if name != "subjects" and "log_prob" in site}
    density = sum(sites.values()).flatten() + volume.log()
    if joint.outcome.family.truncated:
        latents = joint.latents(population, effects[:, None], padded.traits)
        times = outcome_distribution(joint.outcome, population, latents, padded.covariates, padded.observations)
        density -= (sites["effects"] - times.cumulative(padded.observations.entry)).logsumexp(0) + volume.log()
    return effects, density


@pytest.mark.parametrize("name", INTEGRALS)
def test_integral_and_subject_effects_equal_brute_force(name):
    source, (model, values) = INTEGRALS[name]
    visits = cohort(source, 200, seed=2)
    visits.loc[visits["id"] == 0, "y"] = np.nan
    visits.loc[(visits["id"] == 1) & ~visits["t"].isin([0, 3]), "y"] = np.nan
    encoding, everyone = encode(model, visits)
    blueprint, population = at_values(encoding, everyone, values)
    few = everyone.select(np.isin(np.arange(200), [0, 1, *np.argsort(everyone.outcome.numpy()[2:])[[0, 100, -1]] + 2]))
    integrator = blueprint.integrator(few)
    grids = [brute_force(blueprint, few, population, each) for each in range(len(few.counts))]
    expected = [density.logsumexp(0) for _, density in grids]
    for nodes, dtype, tolerance in ((47, torch.float64, 2e-4), (15, torch.float32, 1e-2)):
        structure = integrator.model
        integrand = Integrand(
            structure.kind(2 * nodes), structure.coefficients(population), integrator.subjects.ready(dtype)
        )
        found = integrand.log_likelihood(stretched_rule(nodes, 4, dtype).place)[0]
        np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)

    repeated = population.repeat(60)
    drawn = drawn_effects(integrator, repeated, 100, True)
    for subject, (effects, density) in enumerate(grids):
        mean, own = density.softmax(0) @ effects, slice(blueprint.joint.layout.varying)
        sd = (density.softmax(0) @ (effects - mean) ** 2).sqrt()
        np.testing.assert_allclose(((drawn[:, subject].mean(0) - mean) / sd)[own], 0, atol=0.05)
        np.testing.assert_allclose((drawn[:, subject].std(0) / sd)[own], 1, atol=0.04)


@pytest.mark.parametrize("case", CASES)
def test_gradient_equals_finite_differences_and_draws_follow_the_prior(case):
    blueprint, posterior, start = posterior_of(reference_model(case), cohort(case, 25))
    posterior.likelihood.use_rule(Quadrature(True, 47, 31))
    position = start + 0.2 * torch.arange(len(start)).sin()
    steps = 1e-5 * torch.eye(len(start), dtype=torch.float64)
    differences = posterior.value_and_gradient(position + steps)[0] - posterior.value_and_gradient(position - steps)[0]
    np.testing.assert_allclose(posterior.value_and_gradient(position[None])[1][0], differences / 2e-5, atol=2e-3)
    joint, population = blueprint.joint, blueprint.joint.constrain(position[None])[0]
    torch.testing.assert_close(joint.restore(joint.report(population)), population)
    torch.testing.assert_close(joint.unconstrain(population)[0], position)

    drawn = pd.DataFrame(joint.report(blueprint.prior().draw(2000, np.random.default_rng(0))), columns=blueprint.names)
    laws = {
        "outcome_sd": stats.halfnorm(0, 2),
        "outcome_dispersion": stats.halfnorm(),
        "residual_corr": stats.truncnorm(-1, 1, 0.5, 0.5),
        "residual_corr[2,5]": stats.beta(4, 4, -1, 2),
        "baseline[Intercept]": stats.norm(0, 5),
        "baseline[shape]": stats.truncnorm(-1, np.inf, 1),
        "log_variance[Intercept]": stats.norm(0, 2),
        "outcome[z]": stats.norm(0, 2),
    }
    for name in set(laws) & set(drawn):
        assert stats.kstest(drawn[name], laws[name].cdf).pvalue > 1e-3, name


def cloglog(event, linear):
    return stats.gumbel_l.logcdf(linear) if event else stats.gumbel_l.logsf(linear)


def negative_binomial(count, linear):
    return stats.nbinom.logpmf(count, np.e, np.e / (np.e + np.exp(linear)))


@pytest.mark.parametrize(
    ("family", "outcomes", "log_density"),
    [
        (Poisson(), [0, 1, 7, 3000], lambda count, linear: stats.poisson.logpmf(count, np.exp(linear))),
        (NegativeBinomial(), [0, 1, 7, 3000], negative_binomial),
        (ComplementaryLogLog(), [0, 1], cloglog),
        (Probit(), [0, 1], lambda event, linear: stats.norm.logcdf((2 * event - 1) * linear)),
        (
            Ordinal(classes=4),
            [0, 1, 2, 3],
            lambda code, linear: np.log(
                -np.diff([1 + 0 * linear, *(special.expit(linear - cut) for cut in (0, 1, 2)), 0 * linear], axis=0)[
                    code
                ]
                + 1e-300
            ),
        ),
    ],
    ids=["poisson", "negative_binomial", "cloglog", "probit", "ordinal"],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-3), (torch.float64, 1e-3)])
def test_expected_likelihoods_equal_scipys_in_the_tails(family, outcomes, log_density, dtype, tolerance):
    observed = family.observe(Observations.of(outcomes))
    likelihood = family.likelihood(observed.to(dtype), torch.zeros(1, family.ancillaries).double(), normal_rule(1, 47))
    for mean in (-6, 0, 3, 8):
        for variance in (0.02, 1, 3):
            linear = np.linspace(-30, 25, 220_001)
            terms = np.array([log_density(each, linear) for each in outcomes]) + stats.norm.logpdf(
                linear, mean, variance**0.5
            )
            expected = special.logsumexp(terms, 1) + np.log(linear[1] - linear[0])
            found = likelihood.log_expected(*torch.tensor([mean, variance], dtype=dtype)[:, None, None, None])[0, 0]
            found = found + (0 if likelihood.constant is None else likelihood.constant.flatten())
            np.testing.assert_allclose(found, expected, atol=tolerance, rtol=1e-5, err_msg=f"{mean} {variance}")


def test_the_spline_baseline_is_a_distribution_that_its_draws_follow():
    family, own = Survival(centre=1.0, knots=(0.0, 1.0, 1.8)), torch.tensor([-2, 2, 0.5, 1, 3]).double()
    times = torch.logspace(-4, 2, 4000, dtype=torch.float64)
    distribution = family.distribution(0.3 + 0 * times[:, None], own, Observations.of(0 * times, entry=0.7, time=1e3))
    density = distribution.log_prob(torch.stack([1 + 0 * times, times], 1)).exp()
    below = integrate.cumulative_trapezoid(density, times, initial=0)
    np.testing.assert_allclose(below, 1 - (-distribution.cumulative(times)).exp(), atol=1e-5)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        shares = np.interp(distribution.sample()[:, 1], times, below)
    entry = np.interp(0.7, times, below)
    assert stats.kstest(shares, stats.uniform(entry, 1 - entry).cdf).pvalue > 0.01


IN_EVERY_RUN = ("survival", "least_squares")


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in IN_EVERY_RUN else pytest.mark.slow) for case in CASES]
)
def test_the_posterior_equals_numpyros_over_all_subject_effects(case):
    fit = quick(reference_model(case), jv.read(REFERENCES / f"{case}.csv"), compile=False)
    expected = pd.read_csv(REFERENCES / f"{case}.expected.csv", index_col="parameter")
    assert fit.converged
    assert sorted(expected.index) == sorted(fit.summary().index)
    assert_matches(fit.summary().loc[expected.index], expected)
