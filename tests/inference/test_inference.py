"""The samplers on targets whose answer is known."""

import math

import numpy as np
import pyro
import pytest
import torch

from jvtorch.inference.diagnostics import chain_diagnostics, smooth_weights
from jvtorch.inference.hmc import Dynamics
from jvtorch.inference.importance import draw_approximation
from jvtorch.inference.mode import Search, find_mode, find_modes
from jvtorch.inference.sampler import run_sampler, start_sampler
from jvtorch.inference.svi import run_svi, start_svi
from jvtorch.inference.target import Gaussian, normal_noise
from jvtorch.inference.transport import Transport, make_bends


class Toy:
    size, device, batches = 1, torch.device("cpu"), 1

    def __init__(self, dimension, log_density):
        self.dimension, self.log_density = dimension, log_density

    def value_and_gradient(self, position, batch=None):
        with torch.enable_grad():
            position = position.detach().requires_grad_()
            value = self.log_density(position)
            (gradient,) = torch.autograd.grad(value.sum(), position)
        return value.detach().nan_to_num(-math.inf), gradient.nan_to_num(0, 0, 0)

    def model(self, batch=None):
        position = pyro.sample(
            "position", pyro.distributions.Normal(torch.zeros(self.dimension), 1).to_event(1).mask(False)
        )
        pyro.factor("density", self.log_density(position))
        return position

    def refine(self, position, margin=1.0):
        return False

    def inflate(self, position, factor):
        return position * factor


def skewed_banana(x):
    """exp(x0) is Gamma(2), x1 is normal around a parabola in x0, and x2 is a narrow normal."""
    return 2 * x[:, 0] - x[:, 0].exp() - 0.5 * (x[:, 1] - 0.4 * x[:, 0] ** 2) ** 2 - 0.5 * ((x[:, 2] - 3) / 0.01) ** 2


LOG_GAMMA_MEAN, LOG_GAMMA_VARIANCE = 1 - np.euler_gamma, np.pi**2 / 6 - 1
BANANA_MEAN = np.array([LOG_GAMMA_MEAN, 0.4 * (LOG_GAMMA_MEAN**2 + LOG_GAMMA_VARIANCE), 3])


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


def bent_map():
    frame = Gaussian(normal_noise(generator(1), 3), torch.eye(3) + 0.3 * normal_noise(generator(2), 3, 3))
    return Transport(frame, make_bends(0.6 * normal_noise(generator(3), 2, 7), frame))


def test_the_transport_map_inverts_and_pulls_back_gradients():
    transport, standard = bent_map(), normal_noise(generator(), 5, 3).requires_grad_()
    position, trail = transport.forward(standard)
    torch.testing.assert_close(transport.inverse(position)[0], standard)
    jacobians = [
        torch.autograd.functional.jacobian(lambda x: transport.forward(x)[0], z, create_graph=True) for z in standard
    ]
    log_volume = torch.linalg.slogdet(torch.stack(jacobians))[1]
    expected = torch.autograd.grad((position.sin().sum(1) + log_volume).sum(), standard)[0]
    torch.testing.assert_close(transport.pull(trail, position.sin().sum(1), position.cos())[1], expected)
    normal = torch.distributions.Normal(0, 1).log_prob(standard).sum(1)
    torch.testing.assert_close(transport.log_density(position), normal - log_volume)


def test_the_integrator_is_reversible_and_second_order():
    dynamics = Dynamics(Toy(3, lambda x: -(x**2).sum(1) - x[:, 0] ** 4 / 8), bent_map())
    start, momentum = dynamics.at(normal_noise(generator(), 4, 3)), normal_noise(generator(1), 4, 3)
    step = torch.full((4, 1), 0.02, dtype=torch.float64)
    end, final, coarse = dynamics.attempt(start, momentum, step, 10, 0)
    torch.testing.assert_close(dynamics.integrate(end, -final, step, 10)[0].standard, start.standard)
    np.testing.assert_allclose(coarse / dynamics.attempt(start, momentum, step, 10, 1)[2], 9, rtol=0.1)


def test_retries_leave_the_target_invariant():
    """Exact draws stay exact under steps so long that many are retried."""
    exact = torch.from_numpy(np.log(np.random.default_rng(0).gamma(2, size=(40_000, 1))))
    target = Toy(1, lambda x: 2 * x[:, 0] - x[:, 0].exp())
    dynamics = Dynamics(target, Transport(Gaussian(exact.new_zeros(1), 2 * exact.new_ones(1, 1))))
    point, random = dynamics.at_position(exact), generator()
    for _ in range(8):
        point, transition = dynamics.transition(point, 1.3, 2, 2, random)
    assert (transition.acceptance < math.exp(-8)).double().mean() > 0.15
    assert float(point.position.mean()) == pytest.approx(LOG_GAMMA_MEAN, abs=0.015)
    assert float(point.position.var()) == pytest.approx(LOG_GAMMA_VARIANCE, abs=0.025)


def test_the_mode_and_its_curvature():
    mode = find_mode(
        Toy(3, skewed_banana), torch.zeros(3, dtype=torch.float64), search=Search(tolerance=1e-8)
    ).approximation
    np.testing.assert_allclose(mode.centre, [math.log(2), 0.4 * math.log(2) ** 2, 3], atol=1e-3)
    np.testing.assert_allclose(mode.scale.norm(dim=1)[::2], [0.5**0.5, 0.01], rtol=0.02)


def test_a_second_mode_far_out_is_found():
    target = Toy(2, lambda x: torch.logaddexp(-8 * ((x - 1) ** 2).sum(1), -0.5 * ((x - 6) ** 2).sum(1)))
    modes = find_modes(target, torch.zeros(2, dtype=torch.float64) + 0.8)
    np.testing.assert_allclose([mode.approximation.centre for mode in modes], [[6, 6], [1, 1]], atol=0.1)


def test_hmc_recovers_a_skewed_target():
    target, random = Toy(3, skewed_banana), generator()
    state = start_sampler(target, find_modes(target, torch.zeros(3, dtype=torch.float64)), 8, random)
    for _ in run_sampler(target, state, random, torch.Tensor.numpy, 1000, 1000):
        pass
    draws = state.kept()[0].numpy()
    assert (np.abs(draws.mean((0, 1)) - BANANA_MEAN) < 4 * chain_diagnostics(draws)["mcse_mean"]).all()
    assert draws[..., 0].var() == pytest.approx(LOG_GAMMA_VARIANCE, rel=0.08)
    assert state.transport.bends


def test_svi_recovers_a_skewed_target():
    target, random = Toy(3, skewed_banana), generator()
    state = start_svi(target, find_mode(target, torch.zeros(3, dtype=torch.float64)).approximation, random)
    for _ in run_svi(target, state, random):
        pass
    draws, pareto_k = draw_approximation(target, state.transport, 8000, random)
    assert state.settled
    assert pareto_k < 0.7
    np.testing.assert_allclose(draws.mean(0), BANANA_MEAN, atol=0.06)
    assert float(draws[:, 0].var()) == pytest.approx(LOG_GAMMA_VARIANCE, rel=0.1)


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_pareto_k_is_the_tail_index_of_the_weights(shape):
    log_weights = -shape * np.log(np.random.default_rng(0).random(40_000))
    smoothed, pareto_k = smooth_weights(log_weights)
    assert pareto_k == pytest.approx(shape, abs=0.15)
    assert smoothed.argmax() == log_weights.argmax()


def test_diagnostics_see_autocorrelation_and_stuck_chains_in_any_units():
    draws = np.random.default_rng(0).normal(size=(4, 4000, 3))
    for index in range(1, 4000):
        draws[:, index, 1] += 0.6 * draws[:, index - 1, 1]
    draws[0, :, 2] += 1
    found = chain_diagnostics(draws * 1e-20)
    np.testing.assert_allclose(found["ess_bulk"][:2], [16_000, 4000], rtol=0.15)
    assert found["r_hat"][0] < 1.003 < 1.05 < found["r_hat"][2]


def test_a_normal_target_takes_one_gradient_for_an_independent_draw_in_the_tails_too():
    target, random = Toy(6, lambda x: -0.5 * x.square().sum(1)), generator()
    state = start_sampler(target, find_modes(target, torch.ones(6, dtype=torch.float64)), 8, random)
    for _ in run_sampler(target, state, random, torch.Tensor.numpy, 4, 4):
        pass
    state.step_size, state.length, state.records, state.gradients = 1.3, math.pi / 2, [], 0
    for _ in run_sampler(target, state, random, torch.Tensor.numpy, 500, 500):
        pass
    assert state.gradients < 1.05 * 500
    assert chain_diagnostics(state.kept()[0].numpy())["ess_tail"].min() > 0.7 * 8 * 500


def test_a_large_cohorts_poor_guide_is_refitted_from_a_glance():
    def log_density(x):
        calls.append(len(x))
        return -0.5 * x.square().sum(1)

    calls, target = [], Toy(10, log_density)
    target.size = 10**6
    poor = Gaussian(torch.full((10,), 0.25, dtype=torch.float64), torch.eye(10, dtype=torch.float64))
    draws, _ = draw_approximation(target, Transport(poor), 4000, generator())
    assert sum(calls) <= 300
    np.testing.assert_allclose(draws.mean(0), 0, atol=0.06)
    np.testing.assert_allclose(draws.std(0), 1, atol=0.05)
