"""When a fit waits for its kernel, and what it leaves to the background."""

import ast
import pickle
import re
import subprocess
import time

import pandas as pd
import pytest
import torch
from helpers import quick

import jvtorch as jv
from jvtorch.fitting import compiling
from jvtorch.runtime import background, compiled
from jvtorch.runtime.tensors import list_tensors

MODEL = jv.JointModel("id", "y ~ t", time="t")


@pytest.fixture
def cold(tmp_path, monkeypatch, hurried):
    """An empty cache, where any cohort is worth a kernel and none repays it."""
    monkeypatch.setenv("JVTORCH_CACHE", str(tmp_path))
    monkeypatch.setattr(compiling, "COMPILE_FROM", {"hmc": 1})
    for name in ("PAYS_FROM", "PAYS_BY_POINTS"):
        monkeypatch.setattr(compiling, name, {"hmc": 10**6})
    return tmp_path


def printed_options(fit):
    call = ast.parse(f"f({re.search(r'To repeat it: (.*)', str(fit), re.DOTALL)[1]})", mode="eval").body
    return {each.arg: ast.literal_eval(each.value) for each in call.keywords}


@pytest.mark.slow
def test_a_first_fit_does_not_wait_a_repeat_is_compiled_and_both_can_be_repeated(cold, small, monkeypatch):
    monkeypatch.setattr(compiling, "MOST_SURROUNDED", 100)
    first = quick(MODEL, small)
    assert not first.result.run.compiled
    deadline = time.monotonic() + 900
    while any(cold.rglob("*.job")) and time.monotonic() < deadline:
        time.sleep(0.5)
    second = quick(MODEL, small)
    assert printed_options(second)["compile"] is True
    for fit in (first, second):
        pd.testing.assert_frame_equal(quick(MODEL, small, **printed_options(fit)).draws, fit.draws, check_exact=True)


@pytest.mark.parametrize(("distribution", "kernels"), [("normal", 1), ("student_t", 2)])
def test_the_queue_holds_no_data_and_a_failure_is_not_retried(cold, small, monkeypatch, distribution, kernels):
    def no_compiler(kernel):
        attempts.append(kernel)
        raise RuntimeError("No working C++ compiler")

    attempts, model = [], MODEL.replace(distribution=distribution)
    monkeypatch.setattr(background, "BUILDER", "pass")
    monkeypatch.setattr(compiled, "_build", no_compiler)
    quick(model, small)
    queued = [pickle.loads(path.read_bytes()) for path in cold.rglob("*.job")]
    assert len(queued) == kernels
    assert all(each.is_meta for kernel in queued for each in list_tensors(kernel.arguments))
    background.build_queued()
    monkeypatch.setattr(subprocess, "Popen", None)
    with pytest.warns(RuntimeWarning, match=r"tries again.*No working C\+\+ compiler"):
        quick(model, small)
    assert len(attempts) == kernels
    with pytest.warns(RuntimeWarning, match="could not be compiled"):
        quick(model, small, compile=True)
    assert len(attempts) == kernels + 1


def test_a_kernel_that_cannot_be_called_gives_way_to_the_plain_one(cold, small, monkeypatch):
    monkeypatch.setattr(compiled, "load_package", lambda *key: lambda tensors: torch._C.renamed_in_a_later_torch())
    with pytest.warns(RuntimeWarning, match="renamed_in_a_later_torch"):
        found = quick(MODEL, small, compile=True)
    pd.testing.assert_frame_equal(quick(MODEL, small, **printed_options(found)).draws, found.draws)
