"""When a fit waits for its kernel, and what it leaves to the background."""

import ast
import ctypes
import os
import pickle
import re
import subprocess
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import quick

import jvtorch as jv
from jvtorch.fitting import compiling
from jvtorch.runtime import background, compiled, triton_kernels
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


def test_the_builder_shares_the_fits_session_but_not_its_interrupts(cold, monkeypatch):
    """Linux weighs niceness only within a session, so in one of its own the builder would take half of a core."""
    started, plain = [], subprocess.Popen
    monkeypatch.setattr(background, "BUILDER", "import time; time.sleep(60)")
    monkeypatch.setattr(
        subprocess, "Popen", lambda *given, **named: started.append(plain(*given, **named)) or started[0]
    )
    background.build_later([])
    session, group = os.getsid(started[0].pid), os.getpgid(started[0].pid)
    started[0].kill()
    assert (session, group) == (os.getsid(0), started[0].pid)


def test_a_kernel_that_cannot_be_called_gives_way_to_the_plain_one(cold, small, monkeypatch):
    monkeypatch.setattr(compiled, "load_package", lambda *key: lambda tensors: torch._C.renamed_in_a_later_torch())
    with pytest.warns(RuntimeWarning, match="renamed_in_a_later_torch"):
        found = quick(MODEL, small, compile=True)
    pd.testing.assert_frame_equal(quick(MODEL, small, **printed_options(found)).draws, found.draws)


def inner(left, right):
    return [(left * right).sum(1)]


@pytest.mark.slow
def test_a_build_starts_no_card_and_its_kernel_runs_from_the_cache_folder(cold, monkeypatch):
    """An old driver fails on starting, and a cluster's temporary folder may forbid running code."""
    opened, plain = [], ctypes.CDLL
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_rng_state", None)
    monkeypatch.setattr(ctypes, "CDLL", lambda path, *more, **named: opened.append(path) or plain(path, *more, **named))
    values = torch.arange(6.0).view(2, 3)
    function = compiled.Kernel.of(inner, (values, values), ["cn", "cn"]).load(lambda: None)
    assert function(values, values + 1)[0].tolist() == [8, 62]
    assert Path(opened[-1]).is_relative_to(cold)


@pytest.mark.slow
def test_the_gpus_way_of_compiling_serves_other_sizes(tmp_path, monkeypatch, small):
    """On the CPU, where the same calls of torch's write C++ in place of Triton."""

    def save(graph, examples, axes, path):
        fakes = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        triton_kernels.save_kernels(graph, fakes, path)

    monkeypatch.setenv("JVTORCH_CACHE", str(tmp_path))
    monkeypatch.setattr(compiled, "save_package", save)
    monkeypatch.setattr(compiled, "load_package", triton_kernels.load_kernels)
    model = jv.JointModel("id", "y ~ t", random="t", outcome="w ~ b0 + variance", family="probit")
    found, expected = (quick(model, small, method="ml", compile=each) for each in (True, False))
    assert found.result.run.compiled
    pd.testing.assert_frame_equal(found.summary(), expected.summary(), rtol=1e-3, atol=1e-3)
