"""The collapsed density against brute-force integration of the full Pyro model."""

import numpy as np
import pyro
import pytest
import torch
from helpers import drawn_effects, encode, posterior_of, ragged
from scipy import integrate, special, stats

import jvtorch as jv
from jvtorch.analysis.simulation.values import at_values
from jvtorch.density.pyro_models import sample_subjects
from jvtorch.formulas.design import _rcs
from jvtorch.integrals.checked import LADDER
from jvtorch.integrals.integrand import Integrand
from jvtorch.integrals.quadrature import stretched_rule, wide_grid
from jvtorch.outcomes.logistic import log_expected_sigmoid
from jvtorch.parameters.algebra import ShiftedSystem
from jvtorch.parameters.blocks import Population
from jvtorch.runtime.tensors import list_tensors

COUNTS = [0, 1, 2, 500, 5, 3]
MARKER = {"mean[Intercept]": 4, "mean[t]": -0.3, "mean[dose]": 0.5, "log_variance[Intercept]": -0.4}
MARKER |= {"random_sd[b0]": 0.9, "random_sd[b1]": 0.3, "random_sd[log_variance]": 0.6, "random_corr[b0,b1]": 0.3}
COUPLED = {"random_corr[b0,log_variance]": 0.8, "random_corr[b1,log_variance]": -0.2}
CASES = {
    "plain": ("b0 + b1 + variance", "coefficients", {"Intercept": -4, "b0": 0.7, "b1": 0.4, "variance": 1}, {}),
    "coupled": (
        "level + log_variance + z",
        "all",
        {"Intercept": -3, "level": 0.8, "log_variance": 1, "z": 0.5},
        COUPLED,
    ),
    "tiny spread": (
        "b0 + sd",
        "all",
        {"Intercept": -4, "b0": 0.7, "sd": 1},
        COUPLED | {"random_sd[log_variance]": 0.003},
    ),
    "large spread": (
        "b0 + log_variance",
        "all",
        {"Intercept": -3, "b0": 0.7, "log_variance": 0.5},
        {"random_sd[log_variance]": 2.5},
    ),
    "strong": ("b0 + b1 + log_variance", "all", {"Intercept": -18, "b0": 5, "b1": 8, "log_variance": 4}, COUPLED),
    "rare": ("b0 + log_variance", "coefficients", {"Intercept": -24, "b0": 1, "log_variance": 1}, {}),
    "spline and interactions": (
        "rcs(variance, knots=[0.4, 0.8, 1.6]) + b0:variance + b1:z",
        "all",
        {"Intercept": -1, "variance": 1.5, "variance'": -0.8, "b0:variance": -0.2, "b1:z": 2},
        COUPLED,
    ),
}


def make_case(name):
    terms, correlate, outcome, changes = CASES[name]
    model = jv.JointModel("id", "y ~ t + dose", random="t", outcome=f"w ~ {terms}", correlate=correlate, rounding=0)
    values = MARKER | changes | {f"outcome[{key}]": value for key, value in outcome.items()}
    visits = model.simulate(ragged(COUNTS), values, seed=2)
    encoding, cohort = encode(model, visits.assign(w=(visits["id"] + 1) % 2))
    blueprint, population = at_values(encoding, cohort, values)
    return blueprint, cohort, blueprint.integrator(cohort), population


def brute_force(blueprint, cohort, population, subject):
    """A dense grid over (b, u) and the log of the full model's density times each cell's volume.

    Dense Gaussian algebra only places the grid; the density is Pyro's.
    """
    joint, (padded,) = blueprint.joint, blueprint.padded(cohort, [torch.tensor([subject])])
    centre, factor = joint.centre(population)[0], joint.effects.basis @ population.scale_tril[0]
    covariance, long = factor @ factor.T, cohort.counts[subject] > 100
    design, residual = (
        padded.designs.random[0],
        padded.marker[0] - padded.designs.fixed[0] @ joint.marker.mean(population.mean)[0],
    )
    spread, middle = covariance[2, 2].sqrt(), centre[2]
    if long and spread > 0.1:
        spread, middle = 0.075, (residual - design @ torch.linalg.lstsq(design, residual).solution).var().log()
    u = middle + spread * torch.linspace(-7, 7, 29 if long else 113, dtype=torch.float64)
    kappa = covariance[:2, 2] / covariance[2, 2]
    precision = torch.linalg.inv(covariance[:2, :2] - kappa.outer(covariance[2, :2]))
    posterior = torch.linalg.inv(precision + design.T @ design / u.exp()[:, None, None])
    pull = (u - centre[2])[:, None] * (precision @ kappa) + design.T @ residual / u.exp()[:, None]
    line = torch.linspace(-7, 7, 17 if long else 49, dtype=torch.float64)
    root = torch.linalg.cholesky(posterior)
    b = centre[:2] + (posterior @ pull[:, :, None]).mT + torch.cartesian_prod(line, line) @ root.mT
    effects = torch.cat([b, u[:, None, None].expand(-1, b.shape[1], 1)], 2)
    conditioned = pyro.condition(sample_subjects, {"effects": effects[:, :, None]})
    trace = pyro.poutine.trace(conditioned).get_trace(joint, population, padded)
    trace.compute_log_prob()
    density = sum(trace.nodes[site]["log_prob"][..., 0] for site in ("effects", "marker", "outcome"))
    volume = root.logdet()[:, None] + 2 * (line[1] - line[0]).log() + (u[1] - u[0]).log()
    return effects.flatten(0, 1), (density + volume).flatten()


def collapsed(integrator, population, rung):
    nodes, steps, dtype = LADDER[rung]
    subjects = integrator.subjects.ready(dtype)
    integrand = Integrand(integrator.model.kind(), integrator.model.coefficients(population), subjects)
    return integrand.integrate(*stretched_rule(nodes, steps, dtype).place(integrand))


@pytest.mark.parametrize("name", CASES)
def test_integral_and_subject_effects_equal_brute_force(name):
    blueprint, cohort, integrator, population = make_case(name)
    grids = [brute_force(blueprint, cohort, population, subject) for subject in range(len(COUNTS))]
    expected = [log_weights.logsumexp(0) for _, log_weights in grids]
    integrand = Integrand(integrator.model.kind(), integrator.model.coefficients(population), integrator.subjects)
    np.testing.assert_allclose(integrand.integrate(*wide_grid(integrand, 150))[0], expected, atol=2e-5, rtol=0)
    np.testing.assert_allclose(collapsed(integrator, population, 6)[0], expected, atol=2e-5, rtol=0)
    np.testing.assert_allclose(collapsed(integrator, population, 3)[0], expected, atol=1e-3, rtol=0)
    np.testing.assert_allclose(collapsed(integrator, population, 0)[0], expected, atol=3e-2, rtol=0)

    repeated = population.repeat(100)
    drawn = drawn_effects(integrator, repeated, 100, True, 31)
    for subject, (effects, log_weights) in enumerate(grids):
        mean = log_weights.softmax(0) @ effects
        sd = (log_weights.softmax(0) @ (effects - mean) ** 2).sqrt()
        np.testing.assert_allclose((drawn[:, subject].mean(0) - mean) / sd, 0, atol=0.04)
        np.testing.assert_allclose(drawn[:, subject].std(0) / sd, 1, atol=0.03)


@pytest.mark.parametrize("name", CASES)
def test_gradient_equals_finite_differences(name):
    _, _, integrator, population = make_case(name)
    leaves = Population(*(field.clone().requires_grad_() for field in list_tensors(population)))
    gradients = torch.autograd.grad(
        collapsed(integrator, leaves, 7).sum(), list_tensors(leaves), materialize_grads=True
    )
    generator = torch.Generator().manual_seed(0)
    for index, (field, gradient) in enumerate(zip(list_tensors(population), gradients, strict=True)):
        step = 1e-6 * torch.randn(field.shape, generator=generator, dtype=torch.float64) * field.abs().clamp(max=1)
        step = step if index else step + 1e-6
        up, down = (Population(*population[:index], field + sign * step, *population[index + 1 :]) for sign in (1, -1))
        difference = (collapsed(integrator, up, 7) - collapsed(integrator, down, 7)).sum() / 2
        assert float((gradient * step).sum()) == pytest.approx(float(difference), rel=1e-4, abs=1e-10)


def test_the_posteriors_gradient_equals_finite_differences(small):
    model = jv.JointModel("id", "y ~ t + sex", random="t", outcome="w ~ level + rcs(sd) * sex")
    _, posterior, start = posterior_of(model, small)
    posterior.likelihood.use_rung(6)
    position = start + 0.2 * torch.randn(len(start), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    gradient = posterior.value_and_gradient(position[None])[1]
    steps = 1e-5 * torch.eye(len(start), dtype=torch.float64)
    differences = posterior.value_and_gradient(position + steps)[0] - posterior.value_and_gradient(position - steps)[0]
    np.testing.assert_allclose(gradient[0], differences / 2e-5, atol=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 5e-7)])
def test_expected_sigmoid_is_relatively_accurate_in_the_tails(dtype, tolerance):
    for variance in (1e-8, 0.3, 4, 30, 400):
        for mean in (-60, -20, -7, -1, 0, 2, 15):
            z = np.linspace(-25, 25, 50_001)
            terms = special.log_expit(mean + variance**0.5 * z) + stats.norm.logpdf(z)
            expected = np.log(integrate.trapezoid(np.exp(terms), z))
            found = log_expected_sigmoid(torch.tensor(mean, dtype=dtype), torch.tensor(variance, dtype=dtype))
            assert float(found) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("size", [1, 2, 4, 7])
def test_unrolled_algebra_equals_dense(size):
    generator = torch.Generator().manual_seed(size)
    root, vector = torch.randn(size, size + 1, generator=generator, dtype=torch.float64).split([size, 1], 1)
    gram, shift = root @ root.T, torch.tensor(0.3, dtype=torch.float64)
    dense = gram + shift * torch.eye(size)
    system = ShiftedSystem([row[: index + 1].unbind() for index, row in enumerate(gram)], shift)
    torch.testing.assert_close(torch.stack(system.solve(system.sweep(vector[:, 0]))), dense.inverse() @ vector[:, 0])
    torch.testing.assert_close(system.inverse_trace(), dense.inverse().trace())
    torch.testing.assert_close(system.log_shrinkage(shift), size * shift.log() - dense.logdet())


def test_spline_is_the_papers():
    x, knots = np.linspace(-1, 12, 50), [1, 2, 4, 7]
    cube = np.maximum(x[:, None] - knots, 0) ** 3
    for index in (0, 1):
        expected = cube[:, index] - cube[:, 2] * (7 - knots[index]) / 3 + cube[:, 3] * (4 - knots[index]) / 3
        np.testing.assert_allclose(_rcs(x, knots=knots)[index + 1], expected, atol=1e-10)


@pytest.mark.parametrize("random", ["1", "0 + t", "t + I(t ** 2)", "bs(t, df=5)"])
def test_marker_likelihood_equals_dense_algebra_for_any_random_design(random):
    visits = ragged([3, 9, 1, 12, 6], seed=1)
    visits.loc[visits["id"] == 4, "t"] = 2.0  # several visits that determine only one combination of b
    visits["y"] = np.random.default_rng(0).normal(size=len(visits))
    blueprint, posterior, start = posterior_of(
        jv.JointModel("id", "y ~ t + dose + z", random=random, correlate="coefficients", rounding=0), visits
    )
    population = blueprint.joint.constrain(start[None] + 0.3 * torch.arange(len(start)).sin())[0]
    cohort, joint = encode(jv.JointModel(**blueprint.encoding.model.arguments()), visits)[1], blueprint.joint
    factor, mu = (joint.effects.basis @ population.scale_tril[0]).numpy(), float(joint.centre(population)[0, -1])
    u, expected = np.linspace(mu - 6, mu + 6, 301), 0
    for subject in range(5):
        rows = cohort.owner == subject
        spread = cohort.random[rows].numpy() @ factor[:-1]
        residual = (cohort.marker - cohort.fixed @ joint.marker.mean(population.mean)[0])[rows]
        densities = [
            stats.multivariate_normal.pdf(residual, cov=spread @ spread.T + np.exp(each) * np.eye(len(spread)))
            for each in u
        ]
        expected += np.log(integrate.trapezoid(densities * stats.norm.pdf(u, mu, np.linalg.norm(factor[-1])), u))
    posterior.likelihood.use_rung(6)
    assert float(posterior.likelihood(population)) == pytest.approx(expected, abs=1e-6)


def test_the_quadrature_refines_itself_when_it_must():
    model = jv.JointModel("id", "y ~ t", outcome="w ~ log_variance")
    values = {"mean[Intercept]": 0, "mean[t]": 0, "log_variance[Intercept]": 0, "random_sd[b0]": 1}
    values |= {"random_sd[log_variance]": 2.5, "outcome[Intercept]": 0, "outcome[log_variance]": 5}
    _, posterior, start = posterior_of(model, model.simulate(ragged([2] * 120), values, seed=0))
    position = start + 0.05 * torch.randn(10, len(start), generator=torch.Generator().manual_seed(0))
    position[:, -1] += torch.linspace(5, 15, 10)
    assert posterior.refine(position)
    assert posterior.likelihood.rung > 0
    assert posterior.likelihood.error <= 0.05
    assert not posterior.refine(position)


@pytest.mark.parametrize("seed", range(40))
def test_random_small_cohorts_give_a_finite_density_or_a_clear_error(seed):
    random = np.random.default_rng(seed)
    visits = ragged(random.choice([0, 1, 2, 3, 8], random.integers(2, 25)).tolist(), seed)
    noise = random.standard_t(random.choice([1, 30]), len(visits)) * np.exp(
        random.normal(0, 2, len(visits))[visits["id"]]
    )
    visits["y"] *= (noise.round(random.choice([0, 1, 8])) + random.choice([0, 1e4])) * 10.0 ** random.integers(-9, 9)
    visits["t"] = visits["t"].round(random.choice([0, 5])) * random.choice([1, 365]) + random.choice([0, 19_000])
    visits["w"] = random.choice([0, 1, np.nan], len(visits), p=[0.5, 0.4, 0.1])[visits["id"]]
    model = jv.JointModel(
        "id",
        str(random.choice(["y ~ 1", "y ~ t", "y ~ t * z + dose"])),
        random=str(random.choice(["1", "t", "t + I(t ** 2)"])),
        outcome=str(
            random.choice(["w ~ level + variance", "w ~ rcs(variance) + z", "w ~ b0 * log_variance", "w ~ sd:z"])
        ),
        correlate=str(random.choice(["all", "coefficients", "none"])),
    )
    try:
        _, posterior, start = posterior_of(model, visits)
    except jv.InputError as error:
        assert any(
            cause in str(error)
            for cause in ("two classes", "collinear", "same value", "No visit", "No subject", "does not vary")
        )
        return
    position = start + 0.3 * torch.from_numpy(random.normal(size=(4, len(start))))
    value, gradient = posterior.value_and_gradient(position)
    assert value.isfinite().all()
    assert gradient.isfinite().all()
    assert not any(each.isnan().any() for each in posterior.value_and_gradient(position * 300))
