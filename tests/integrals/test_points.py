"""The general integral against the collapsed one, and its sampler's exactness and state."""

import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from family_references import reference_model
from helpers import assert_matches, encode, quick
from scipy import stats

import jvtorch as jv
from jvtorch.density import renewed
from jvtorch.density.posterior import Posterior
from jvtorch.density.renewed import PointsPosterior
from jvtorch.examples import CASES, MARKER_CASES, cohort
from jvtorch.fitting.preparing import prepare
from jvtorch.inference.mode import find_mode
from jvtorch.inference.target import normal_noise
from jvtorch.integrals import chunks
from jvtorch.integrals.base import Quadrature
from jvtorch.integrals.points import weighed
from jvtorch.integrals.points.lattice import lattice, scores, uniforms
from jvtorch.outcomes.observations import Observations

REFERENCES = ROOT / "tests/references"
CPU = torch.device("cpu")
SHIFTED = {"marker": "y ~ t + end", "effect_covariates": "z + years", "outcome": "w ~ I(level ** 2) + log_variance + z"}


@pytest.mark.parametrize("case", [*CASES, "shifted"])
def test_likelihoods_and_predictions_equal_the_collapsed_integrals(case, monkeypatch):
    monkeypatch.setattr(weighed, "COUNTS", (4096,))
    monkeypatch.setattr(weighed, "ANCHORED_SHARE", 1)
    visits = cohort("binary" if case == "shifted" else case, 60)
    visits = visits.assign(
        years=visits["years"].mask((visits["id"] % 4 == 0) & (case == "shifted")), y=visits["y"].mask(visits["id"] == 1)
    )
    model = CASES["binary"].model.replace(**SHIFTED) if case == "shifted" else CASES[case].model
    encoding, everyone = encode(model, visits)
    blueprint, _, start = prepare(encoding, everyone)
    population = blueprint.joint.constrain(start + 0.15 * torch.arange(2 * len(start)).view(2, -1).sin())[0]
    few, family = everyone.select(np.arange(60) < 8), blueprint.joint.outcome.family

    def numbers(integrator):
        found = [integrator.map_likelihoods(lambda *both: torch.cat(both, 1), population)]
        if encoding.outcome:
            asked = Observations.of(torch.zeros(8), 0.2, 1.0, 4.0)
            found.append(
                integrator.map_forecasts(
                    lambda chunk, each: family.predict(each, asked.select(chunk))[0].T.abs().log(), population
                )
            )
        return np.hstack(found)

    exact = numbers(blueprint.integrator(few)._replace(rule=Quadrature(True, 47, 31)))
    np.testing.assert_allclose(
        numbers(blueprint.integrator(few, by_points=True)._replace(rule=Quadrature(True, 8, 1024, True))),
        exact,
        atol=4e-3,
    )


def test_the_fewest_points_give_an_unbiased_estimate():
    shifts = uniforms(torch.arange(200_000), 3).double()
    assert max(stats.kstest(row, "uniform").statistic for row in shifts) < 0.004
    assert (shifts.corrcoef() - torch.eye(3)).abs().max() < 0.008
    z, log_volume = scores(lattice(4, 3), shifts[:, None])
    weights = (log_volume - sum(each.square() for each in z) / 2).exp()
    assert float((weights * (0.5 * z[0] - 0.3 * z[2]).exp()).mean()) == pytest.approx(np.exp(0.17), abs=0.003)


@pytest.mark.parametrize("case", MARKER_CASES)
def test_the_gradient_equals_finite_differences_and_parameters_go_round(case):
    blueprint, integrator, start = prepare(*encode(MARKER_CASES[case].model, cohort(case, 30)))
    target, position = PointsPosterior(integrator, None, CPU), start + 0.1 * torch.arange(len(start)).sin()
    target.prior = blueprint.prior()
    target.centre_on(start)
    steps = 1e-5 * torch.eye(len(start), dtype=torch.float64)
    differences = target.value_and_gradient(position + steps)[0] - target.value_and_gradient(position - steps)[0]
    np.testing.assert_allclose(target.value_and_gradient(position[None])[1][0], differences / 2e-5, atol=1e-4)
    joint, population = blueprint.joint, blueprint.joint.constrain(position[None])[0]
    torch.testing.assert_close(joint.unconstrain(joint.restore(joint.report(population)))[0], position)


def test_fixed_points_are_not_those_that_the_sites_were_fitted_to():
    """The same ones would bias every subject's estimate alike, which adds up over a cohort."""
    encoding, everyone = encode(CASES["binary"].model, cohort("binary", 4000))
    blueprint, collapsed, start = prepare(encoding, everyone)
    centre, scale = find_mode(exact := Posterior(collapsed, None, CPU), start).approximation
    target = PointsPosterior(blueprint.integrator(everyone, by_points=True), blueprint.prior(), CPU)
    target.centre_on(centre)
    slope = exact.value_and_gradient(centre[None])[1][0]
    own, *others = (((target._slope(64, None, salt) - slope) @ scale).norm() for salt in range(7))
    assert own < 1.5 * max(others)


def test_points_that_are_checked_on_a_sample_serve_the_whole_cohort(monkeypatch):
    monkeypatch.setitem(chunks.BATCH_SUBJECTS, "cpu", 100)
    monkeypatch.setattr(renewed, "SITES_KEPT_FROM", 0)
    encoding, everyone = encode(CASES["binary"].model, cohort("binary", 1600))
    blueprint, collapsed, start = prepare(encoding, everyone)
    exact = Posterior(collapsed, blueprint.prior(), CPU)
    draws = find_mode(exact, start).approximation.colour(normal_noise(torch.Generator().manual_seed(0), 24, len(start)))
    target = PointsPosterior(blueprint.integrator(everyone, by_points=True), blueprint.prior(), CPU)

    def error():
        return (target.value_and_gradient(draws)[0] - exact.value_and_gradient(draws)[0]).std()

    target.centre_on(draws[0])
    assert error() > target.likelihood.rule.tolerance
    assert target.refine(draws)
    assert not target.refine(draws)
    assert error() < target.likelihood.rule.tolerance
    resumed = PointsPosterior(blueprint.integrator(everyone, by_points=True), blueprint.prior(), CPU)
    resumed.likelihood.use_rule(target.likelihood.rule)
    resumed.restore(target.snapshot())
    assert resumed.value_and_gradient(draws[:2])[0].equal(target.value_and_gradient(draws[:2])[0])


def test_four_renewed_points_sample_the_exact_posterior():
    fit = quick(reference_model("survival"), jv.read(REFERENCES / "survival.csv"), points=4, compile=False)
    expected = pd.read_csv(REFERENCES / "survival.expected.csv", index_col="parameter")
    assert fit.converged
    assert_matches(fit.summary().loc[expected.index], expected)


@pytest.mark.parametrize("method", ["hmc", "svi", "ml"])
def test_a_run_stopped_at_every_step_gives_the_same_draws(method, hurried, tmp_path):
    model, visits = MARKER_CASES["student_t_limits"].model.replace(random="1"), cohort("student_t_limits", 60)
    options = {"method": method, "draws": 8}
    for _ in range(40):
        try:
            resumed = quick(model, visits, checkpoint=tmp_path / "run.jvt", max_time=0, **options)
            break
        except jv.Stopped:
            continue
    pd.testing.assert_frame_equal(resumed.draws, quick(model, visits, **options).draws, check_exact=True)
    resumed.save(tmp_path / "fit.jvt")
    for name in ("fit.jvt", "run.jvt"):
        arrays = np.load(tmp_path / name)
        by_subject = [
            arrays[each]
            for each in zipfile.ZipFile(tmp_path / name).namelist()
            if each.endswith(".npy") and 60 in arrays[each].shape
        ]
        assert [each.dtype for each in by_subject] == [np.int32] * (name == "run.jvt" and method == "hmc")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=pytest.mark.slow)
        for case in ("student_t_limits", "contaminated", "ratings", "transform", "between_variance", "inertia")
    ],
)
def test_compiled_equals_eager(case):
    blueprint, integrator, start = prepare(*encode(MARKER_CASES[case].model, cohort(case, 77)))
    position, found = start + 0.2 * torch.arange(3 * len(start)).view(3, -1).sin(), []
    for compile_from in (0, np.inf):
        target = PointsPosterior(integrator, blueprint.prior(), CPU, compile_from=compile_from)
        target.centre_on(start)
        found.append(
            [
                *target.value_and_gradient(position),
                target.likelihood.value(target.joint.constrain(position)[0], 128, 1, 64),
            ]
        )
        assert target.likelihood.compiled == (compile_from == 0)
    torch.testing.assert_close(*found, rtol=1e-4, atol=5e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("case", MARKER_CASES)
def test_a_gpu_renews_the_cpus_points(case):
    blueprint, integrator, start = prepare(*encode(MARKER_CASES[case].model, cohort(case, 200)))
    position, found = start + 0.1 * torch.arange(4 * len(start)).view(4, -1).sin(), []
    for device in (CPU, torch.device("cuda")):
        target = PointsPosterior(integrator, blueprint.prior(), device)
        target.centre_on(start.to(device))
        for _ in range(8):  # the last ones replay a graph, which must see the new points
            target.renew(position.to(device))
            last = target.value_and_gradient(position.to(device))
        found.append([each.cpu() for each in last])
    assert target._replayed.graphs
    torch.testing.assert_close(*found, rtol=1e-3, atol=0.1)
