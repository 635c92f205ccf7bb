"""The recorded change of variables and prior, against the plain ones."""

import pandas as pd
import pytest
import torch
from helpers import encode, quick
from test_composite_matrix import MODELS, visits  # noqa: F401
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.lowering import fallbacks
from torchgen.aoti.fallback_ops import inductor_fallback_ops

import jvtorch as jv
from jvtorch.density.renewed import posterior_of
from jvtorch.density.surround import Surround
from jvtorch.examples import CASES, MARKER_CASES, cohort
from jvtorch.fitting import compiling
from jvtorch.fitting.preparing import prepare
from jvtorch.runtime.recording import REWRITTEN, record, run_program

ALL = {name: case for name, case in (CASES | MARKER_CASES).items() if name != "unstructured"}  # that is never compiled


def surround_of(model, frame):
    blueprint, integrator, start = prepare(*encode(model, frame))
    posterior = posterior_of(integrator, blueprint.prior(), torch.device("cpu"))
    position = start + 0.3 * torch.arange(3 * len(start)).view(3, -1).sin()
    return Surround(posterior.assemble, posterior.likelihood.model.coefficients, position)


def assert_replays(surround):
    program, position = surround.kernel.arguments[1], surround.position.flip(0) - 0.2
    results = [torch.randn_like(each) for each in surround.blank]
    found = run_program(surround.constants, program, position, *results)
    torch.testing.assert_close(found, surround._plain(position, *results))
    names = {f"aten.{step.name}.{step.overload}" for step in program.steps if step.name not in REWRITTEN}
    external = set(map(str, fallbacks)) - set(map(str, select_decomp_table())) - set(inductor_fallback_ops)
    assert names & external == set(), "a compiled package could not call these"


@pytest.mark.parametrize("case", ALL)
def test_the_program_gives_what_the_density_does(case):
    assert_replays(surround_of(ALL[case].model, cohort(case, 40)))


@pytest.mark.parametrize("name", MODELS)
def test_so_it_does_for_several_parts(name, visits):  # noqa: F811
    assert_replays(surround_of(jv.JointModel("id", "y ~ t", time="t").replace(**MODELS[name]), visits))


@pytest.mark.parametrize("case", ["survival", "gaussian", "ar1"])
def test_other_data_need_no_other_kernel(case):
    first, second = (surround_of(CASES[case].model, cohort(case, 400 + seed, seed)) for seed in (1, 2))
    assert first.kernel.path == second.kernel.path


def test_what_would_be_recorded_wrongly_is_refused():
    def filling(value):
        whole = torch.zeros(3)
        whole[:2] = value
        return [whole]

    for function in (filling, lambda value: [value if value.sum() > 0 else -value]):
        with pytest.raises(RuntimeError, match="cannot be recorded"):
            record(function, torch.ones(2))


@pytest.mark.slow
def test_a_wholly_compiled_run_agrees_and_resumes_to_the_same_draws(paper, paper_fit, monkeypatch, tmp_path):
    monkeypatch.setattr(compiling, "MOST_SURROUNDED", 1000)
    model, options = jv.examples.PAPER_MODEL, {"checkpoint": tmp_path / "run.jvt"}
    whole = quick(model, paper, compile=True, draws=150)
    assert whole.result.run.options["compile"] is True
    expected = paper_fit.summary()
    assert ((whole.summary()["mean"] - expected["mean"]).abs() < 0.15 * expected["sd"]).all()
    quick(model, paper, draws=20, **options)
    pd.testing.assert_frame_equal(quick(model, paper, draws=150, **options).draws, whole.draws, check_exact=True)
