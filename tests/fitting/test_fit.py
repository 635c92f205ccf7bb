import random
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from family_references import reference_model
from helpers import MODEL, encode, posterior_of, quick

import jvtorch as jv
from jvtorch.density import posterior
from jvtorch.inference.hmc import Dynamics
from jvtorch.inference.target import Gaussian
from jvtorch.inference.transport import Transport, make_bends
from jvtorch.integrals import chunks
from jvtorch.integrals.kernel import kernel, kernel_for
from jvtorch.integrals.quadrature import stretched_rule
from jvtorch.runtime import compiled
from jvtorch.runtime.tensors import to_device

PAPER = jv.examples.PAPER_MODEL


def test_a_default_fit_converges_on_the_truth(paper_fit):
    table, truth = paper_fit.summary(), pd.Series(jv.examples.PAPER_VALUES)
    assert paper_fit.converged
    assert paper_fit.result.run.compiled
    assert table["r_hat"].max() <= 1.01
    assert table[["ess_bulk", "ess_tail"]].min().min() >= 400
    assert ((table["mean"] - truth) / table["sd"]).abs().max() < 3
    assert list(paper_fit.draws.columns) == ["chain", "draw", *truth.index]
    for part in ("5,000 visits of 1,000 subjects", "the event is w = 1", "outcome[variance]", "Converged: R-hat"):
        assert part in repr(paper_fit)


def test_arviz_gets_the_same_draws(paper_fit):
    data = paper_fit.to_arviz(log_likelihood=False)
    np.testing.assert_array_equal(np.ravel(data.posterior["outcome[b0]"]), paper_fit.draws["outcome[b0]"])
    assert not data.sample_stats["diverging"].any()


def test_too_few_draws_are_reported(paper):
    with pytest.warns(jv.ConvergenceWarning, match="effective sample size"):
        fit = quick(PAPER, paper, draws=20, chains=3)
    assert not fit.converged
    assert "NOT CONVERGED" in repr(fit)
    assert fit.draws.shape[0] == 60


def test_a_divergence_is_reported(paper_fit):
    diverging = paper_fit.result.statistics["diverging"].clone()
    diverging[0, 0] = True
    result = paper_fit.result
    fit = jv.Fit(replace(result, statistics={"diverging": diverging}), None, PAPER)
    assert not fit.converged
    assert "diverged" in repr(fit)


@pytest.mark.parametrize("method", ["hmc", "svi"])
def test_one_seed_gives_one_result_whatever_the_row_order_and_leaves_no_trace(method, small, hurried):
    first = quick(MODEL, small, method=method, seed=None)
    pyro.param("mine", torch.ones(1))
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(2)
    before = (torch.get_rng_state(), np.random.get_state()[1], random.getstate(), torch.get_num_threads())
    try:
        with torch.no_grad():
            second = quick(
                MODEL, small.sample(frac=1, random_state=np.random.default_rng(0)), method=method, seed=first.seed
            )
            second.check()
        assert torch.get_default_dtype() == torch.float64
        assert list(pyro.get_param_store().keys()) == ["mine"]
    finally:
        torch.set_default_dtype(torch.float32)
        pyro.clear_param_store()
    pd.testing.assert_frame_equal(first.draws, second.draws, check_exact=True)
    assert before[0].equal(torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()
    assert before[2:] == (random.getstate(), torch.get_num_threads())
    torch.set_num_threads(1)
    assert not first.draws.equals(quick(MODEL, small, method=method, seed=first.seed + 1).draws)


def test_progress_is_shown(small, hurried, capsys):
    quick(MODEL, small, progress=True)
    quick(MODEL, small, progress=True, method="svi")
    shown = capsys.readouterr().err
    assert "HMC on cpu, sampling" in shown
    assert "SVI on cpu" in shown


def test_the_compiled_kernel_equals_the_eager_one_at_any_size(small, paper_fit):
    for model, visits, chains, nodes in [
        (PAPER, small, 1, 11),
        (MODEL.replace(marker="y ~ t * age + I(t ** 3)", effect_covariates="0"), small.iloc[:47], 3, 21),
    ]:
        blueprint, target, start = posterior_of(model, visits)
        population = blueprint.joint.constrain(start + 0.1 * torch.arange(chains * len(start)).view(chains, -1).sin())[
            0
        ]
        subjects = blueprint.integrator(encode(model, visits)[1]).subjects.ready(torch.float32)
        arguments = (
            target.likelihood.model.coefficients(population),
            subjects,
            stretched_rule(nodes, 2, torch.float32),
            target.likelihood.model.kind(),
        )
        run = kernel_for(arguments).load(lambda: pytest.fail("other covariates or sizes must not compile again"))
        torch.testing.assert_close(list(run(*arguments)), list(kernel(*arguments)), rtol=1e-4, atol=1e-3)


def test_without_a_compiler_the_fit_still_runs(small, hurried, monkeypatch, tmp_path):
    def no_compiler(*arguments):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setenv("JVTORCH_CACHE", str(tmp_path))
    monkeypatch.setattr(compiled, "_build", no_compiler)
    with pytest.warns(RuntimeWarning, match="could not be compiled"):
        fit = quick(MODEL, small, compile=True)
    assert fit.draws.equals(quick(MODEL, small, compile=False).draws)


def test_minibatched_svi_agrees_with_hmc(paper, paper_fit, monkeypatch):
    monkeypatch.setitem(chunks.BATCH_SUBJECTS, "cpu", 250)
    found, expected = quick(PAPER, paper, method="svi", compile=True).summary(), paper_fit.summary()
    assert ((found["mean"] - expected["mean"]).abs() < 0.2 * expected["sd"]).all()
    assert (found["sd"] / expected["sd"]).between(0.85, 1.15).all()


def test_the_marker_alone(paper, paper_fit):
    fit = quick(PAPER.replace(outcome=None), paper[paper["id"] < 400], method="svi")
    table = fit.summary()
    assert list(table.index) == [name for name in jv.examples.PAPER_VALUES if not name.startswith("outcome")]
    assert ((table["mean"] - pd.Series(jv.examples.PAPER_VALUES)) / table["sd"]).abs().max() < 3
    assert list(fit.predict(paper.head(5), times=[6]).columns) == ["visits", "marker", "marker_lower", "marker_upper"]
    assert fit.check()["passed"].all()


def test_a_constant_subject_is_floored(small):
    random = np.random.default_rng(0)
    visits = pd.DataFrame({"id": np.repeat(np.arange(80), 60), "t": np.tile(np.arange(60), 80)})
    visits["y"] = np.where(
        visits["id"] == 0, 120, 120 + 9 * random.normal(size=80)[visits["id"]] + 5 * random.normal(size=4800)
    )
    for marker in ("y ~ 1", "y ~ t"):
        blueprint, *_ = posterior_of(jv.JointModel("id", marker), visits)
        integrator = blueprint.integrator(encode(jv.JointModel("id", marker), visits)[1])
        assert integrator.floored == (1,)
        assert float(integrator.subjects.floor[0] * blueprint.joint.marker.log_squared_unit.exp()) == pytest.approx(
            59 * 0.25, rel=0.1
        )
    fit = quick(jv.JointModel("id", "y ~ 1"), visits.round())
    assert fit.converged
    assert fit.summary().loc["random_sd[log_variance]", "97.5%"] < 1
    assert "1 subject varies too little to measure (the marker's rounding step is 1)" in repr(fit)


def test_a_separated_outcome_with_six_terms_has_a_finite_honest_posterior():
    visits = jv.examples.paper_simulation(72, seed=2)
    visits = visits.assign(
        a=visits["id"] % 3, w=(visits["id"] >= 36).astype(int), x=visits["id"] / 72, c=np.sin(visits["id"])
    )
    with pytest.warns(jv.PriorWarning, match=r"outcome\[x\]"):
        fit = quick(PAPER.replace(outcome="w ~ b0 + b1 + variance + a + c + x"), visits, compile=True)
    assert fit.converged
    assert 0 < fit.summary().loc["outcome[x]", "2.5%"] < fit.summary().loc["outcome[x]", "97.5%"] < 60


def test_a_variance_effect_is_not_invented_from_a_correlation_with_level():
    model = jv.JointModel("id", "y ~ t", outcome="w ~ b0 + log_variance")
    values = {
        "mean[Intercept]": 0,
        "mean[t]": 0,
        "log_variance[Intercept]": 0,
        "random_sd[b0]": 1,
        "random_sd[log_variance]": 0.7,
    }
    values |= {
        "random_corr[b0,log_variance]": 0.6,
        "outcome[Intercept]": -1,
        "outcome[b0]": 1.5,
        "outcome[log_variance]": 0,
    }
    design = pd.DataFrame({"id": np.repeat(np.arange(1500), 5), "t": np.tile(np.arange(5), 1500)})
    with warnings.catch_warnings():
        warnings.simplefilter("error", jv.ConvergenceWarning)
        table = quick(model, model.simulate(design, values, seed=0), method="svi", draws=600).summary()
    assert ((table["mean"] - pd.Series(values)) / table["sd"]).abs().max() < 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chain": 4}, "Did you mean 'chains'"),
        ({"method": "nuts"}, "Choose from 'hmc', 'svi'"),
        ({"draws": 2.5}, "whole number"),
        ({"device": "cuda:99"}, "not available"),
        ({"device": "mps"}, "float64"),
        ({"max_time": 5}, "needs a `checkpoint`"),
    ],
)
def test_bad_options_are_refused(options, message, small):
    with pytest.raises(jv.InputError, match=message):
        MODEL.fit(small, **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("options", [{"compile": False}, {"compile": True}, {"method": "svi"}])
def test_a_gpu_agrees_with_the_cpu(options, paper):
    found, expected = (quick(PAPER, paper, device=device, **options).summary() for device in ("cuda", "cpu"))
    assert ((found["mean"] - expected["mean"]).abs() < 0.25 * expected["sd"]).all()


@pytest.mark.parametrize("case", [None, *jv.examples.CASES])
def test_the_density_makes_no_tensor_off_its_device(case, small, monkeypatch):
    """torch's meta device refuses to mix with the CPU, as a GPU does."""
    monkeypatch.setattr(chunks, "CPU_CALL_NODES", 3000)
    model = MODEL.replace(
        correlate="all", outcome="w ~ b0 * rcs(sd) + age", priors={"covariance": "inverse_wishart(4, 1)"}
    )
    if case is not None:
        model, small = reference_model(case), jv.examples.cohort(case, 40)
    blueprint, _, start = posterior_of(model, small)
    integrator, meta = blueprint.integrator(encode(model, small)[1]), torch.device("meta")
    target = posterior.Posterior(integrator, blueprint.prior(), meta)
    identity = torch.eye(len(start), dtype=torch.float64)
    bends = make_bends(torch.ones(1, 2 * len(start) + 1, dtype=torch.float64), Gaussian(start, identity))
    dynamics = Dynamics(target, to_device(Transport(Gaussian(start, identity), bends), meta))
    standard = torch.zeros(4, len(start), dtype=torch.float64, device=meta)
    # A meta tensor has no values, so a host sync inside the trajectory would raise.
    value, gradient = dynamics.attempt(dynamics.at(standard), standard, standard[:, :1], 1, 0)[0][1:3]
    assert (value.device, gradient.device, gradient.shape) == (meta, meta, (4, len(start)))
