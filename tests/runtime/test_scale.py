"""What large cohorts, threads, several processes and CUDA graphs do differently."""

import gc
import subprocess
import sys
import threading
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from benchmarks.common import paper_cohort, write_config
from helpers import assert_matches, encode, posterior_of, quick

import jvtorch as jv
from jvtorch.cli.main import main
from jvtorch.data import ordering
from jvtorch.density import posterior
from jvtorch.examples import CASES, PAPER_MODEL, cohort
from jvtorch.fitting.preparing import prepare
from jvtorch.inference import mode, sampler
from jvtorch.integrals import chunks, cohort_likelihood
from jvtorch.integrals.quadrature import stretched_rule
from jvtorch.runtime import devices, replay
from jvtorch.runtime.threads import in_threads


@pytest.mark.slow
def test_two_processes_agree_with_one_and_resume_with_another_count(tmp_path, monkeypatch):
    monkeypatch.setattr(jv.Fit, "report", lambda *arguments: None)
    model, data = CASES["delayed_entry"].model.replace(variance="t"), tmp_path / "visits.csv"
    cohort("delayed_entry", 301).to_csv(data, index=False)
    command = [*write_config(tmp_path / "two.toml", model, data)[3:], "--method", "ml", "--device", "cpu"]

    def torchrun(*more):
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        return subprocess.run(
            [sys.executable, *launcher, "-m", "jvtorch", *command, *more], capture_output=True, text=True
        )

    assert "jvtorch: stopped" in torchrun("--max-time", "0").stderr
    assert main(command) == 0
    resumed = pd.read_csv(tmp_path / "two/summary.csv", index_col=0)
    (tmp_path / "two/checkpoint-ml.jvt").unlink()
    command[command.index("ml")] = "hmc"
    assert main([*command, "--max-time", "0"]) == 4
    done = torchrun("--draws", "40")
    assert done.stdout.count("Wrote summary.csv") == 1

    alone = quick(model, jv.read(data), method="ml").summary()
    np.testing.assert_allclose(resumed[["mean", "sd"]], alone[["mean", "sd"]], rtol=1e-4, atol=1e-5)
    sampled = pd.read_csv(tmp_path / "two/summary.csv", index_col=0)
    assert ((sampled["mean"] - alone["mean"]).abs() < alone["sd"]).all()


SHARDED = """
import torch
import jvtorch as jv
from jvtorch.data.cohort import encode_cohort
from jvtorch.density.posterior import Posterior
from jvtorch.fitting.preparing import prepare
from jvtorch.density.renewed import PointsPosterior
from jvtorch.integrals import chunks
from jvtorch.integrals.shards import launched

chunks.BATCH_SUBJECTS["cpu"] = 20
with launched() as leads:
    for variance in ["1", "t"] * leads:
        model = jv.examples.CASES["delayed_entry"].model.replace(variance=variance, effect_covariates="z + years")
        visits = jv.examples.cohort("delayed_entry", 101)
        visits["years"] = visits["years"].mask(visits["id"] % 5 == 0)
        blueprint, integrator, start = prepare(*encode_cohort(model.specification, visits, None))
        position, found = start + 0.1 * torch.arange(3 * len(start)).view(3, -1).sin(), []
        for shared in (True, False):
            target = Posterior(integrator, None, torch.device("cpu"), shared=shared)
            parts = [target.value_and_gradient(position, batch) for batch in range(target.batches)]
            exact = target.likelihood.exact(target.joint.constrain(position)[0])
            found.append([*target.value_and_gradient(position), *map(sum, zip(*parts)), exact])
            print(len(target.likelihood.chunks.subjects.visits))
        torch.testing.assert_close(*found, rtol=1e-10, atol=1e-9)
    if leads:
        robust, found = model.replace(distribution="student_t", limits=(None, 5)), []
        blueprint, integrator, start = prepare(*encode_cohort(robust.specification, visits, None))
        position = start + 0.1 * torch.arange(3 * len(start)).view(3, -1).sin()
        for shared in (True, False):
            target = PointsPosterior(integrator, None, torch.device("cpu"), shared=shared)
            target.centre_on(position[0])
            target.refine(position, margin=1e8)
            fixed = target.value_and_gradient(position)
            target.renew(position)
            found.append([*fixed, *target.value_and_gradient(position), target.snapshot().counters])
        torch.testing.assert_close(*found, rtol=1e-8, atol=1e-7)
"""


def test_the_sharded_density_and_its_minibatches_equal_the_single_one(tmp_path):
    (script := tmp_path / "sharded.py").write_text(SHARDED)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = subprocess.run([sys.executable, *launcher, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["51", "101"] * 2


@pytest.fixture(scope="module")
def large():
    return jv.examples.paper_simulation(12_000, seed=2)


@pytest.mark.slow
def test_a_nearly_normal_posterior_needs_no_adapting_and_is_the_same(large, paper_fit, monkeypatch):
    monkeypatch.setattr(sampler, "NORMAL_DIVERGENCE", 1.0)
    short = quick(PAPER_MODEL, large)
    assert short.converged
    assert short.result.run.warmup == sampler.NORMAL_WINDOW
    monkeypatch.setattr(sampler, "NORMAL_FROM_SIZE", np.inf)
    assert_matches(short.summary(), quick(PAPER_MODEL, large).summary())


def test_no_number_depends_on_the_threads_and_they_are_given_back(large, paper_fit, hurried):
    def numbers(threads):
        torch.set_num_threads(threads)
        fit = quick(PAPER_MODEL, large.head(15_000))
        assert torch.get_num_threads() == threads
        return fit.draws, fit.subject_effects(), fit.predict(large.head(5000)), fit.loo(), fit.check()

    try:
        several = numbers(3)
    finally:
        one = numbers(1)
    for found, expected in zip(several, one, strict=True):
        pd.testing.assert_frame_equal(found, expected, check_exact=True)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("jvtorch")]


def test_pieces_run_side_by_side_and_an_error_in_one_is_raised():
    meeting = threading.Barrier(2, timeout=30)
    torch.set_num_threads(2)
    try:
        with devices.isolated(), devices.isolated():
            assert sorted(in_threads(lambda _: meeting.wait(), "ab")) == [0, 1]
            with pytest.raises(ZeroDivisionError):
                list(in_threads(lambda each: 1 / each, [1, 0, 2]))
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("size", [0, 1, 500])
def test_sorting_in_blocks_equals_one_sort(size, monkeypatch):
    monkeypatch.setattr(ordering, "BLOCK_ROWS", 16)
    random = np.random.default_rng(size)
    owner, keys = random.geometric(0.1, size), [random.choice([0, 1, 2, np.nan], size) for _ in range(2)]
    np.testing.assert_array_equal(ordering.sort_rows(owner, keys), np.lexsort([*keys, owner]))


def test_a_long_series_pads_few_others_after_a_fit():
    counts = np.r_[[3] * 700, 3000, [3] * 700]
    blueprint, integrator, start = prepare(*encode(PAPER_MODEL.replace(variance="t"), paper_cohort(counts, 0)))
    population, rule = blueprint.joint.constrain(start.expand(10, -1))[0], stretched_rule(11, 2, torch.float64)
    padded = integrator._map(lambda _, each: torch.ones_like(each.subjects.series.mask).sum(0), population, rule)
    assert (padded >= counts).all()
    assert padded.sum() < 5 * counts.sum()


def test_the_sampled_quadrature_check_and_the_head_start_equal_the_whole(large, paper_fit, monkeypatch):
    monkeypatch.setitem(chunks.BATCH_SUBJECTS, "cpu", 1000)
    outlier = large.assign(y=large["y"] + 300 * (large.index == 5 * 11_999))  # in the last minibatch
    _, target, start = posterior_of(PAPER_MODEL, outlier)
    target.likelihood.compile_from = 0
    target.likelihood.use_rung(0)
    found = mode.find_modes(target, start)[0].approximation
    assert found.whiten(mode.find_mode(target, start).approximation.centre[None]).norm() < 0.3
    position = found.colour(torch.randn(4, len(start), generator=torch.Generator().manual_seed(0), dtype=torch.float64))
    sampled = target.likelihood.exact(target.joint.constrain(position)[0])
    monkeypatch.setattr(cohort_likelihood, "GRID_FROM_BATCHES", np.inf)
    assert (target.likelihood.exact(target.joint.constrain(position)[0]) - sampled).std() < 0.01


@pytest.mark.parametrize("case", ["hrs_like", "ordinal"])
def test_float32_would_pass_the_quadrature_check_of_a_million_subjects(case):
    size, is_hrs = 2000, case == "hrs_like"
    visits = jv.examples.hrs_like(size) if is_hrs else cohort(case, size)
    _, target, start = posterior_of(jv.examples.HRS_MODEL if is_hrs else CASES[case].model, visits)
    noise = torch.randn(10, len(start), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    population = target.joint.constrain(mode.find_mode(target, start).approximation.colour(noise))[0]
    values = []
    for double in (False, True):
        target.likelihood.chunks.use(cohort_likelihood.Quadrature(double, 11, 11), 2, False)
        values.append(target.likelihood(population))
    # The error grows with the subjects, and the posterior's width shrinks with their root.
    assert (values[0] - values[1]).std() * (10**6 / size) ** 0.5 < 0.05


@pytest.mark.slow
def test_the_compiled_kernel_keeps_its_precision_over_a_very_long_series():
    _, target, start = posterior_of(PAPER_MODEL.replace(variance="t"), paper_cohort(np.r_[[4] * 100, 20_000], 1))
    target.likelihood.compile_from = 0
    target.likelihood.use_rung(0)
    noise = torch.randn(10, len(start), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    position = mode.find_mode(target, start).approximation.colour(noise)
    found = target.likelihood(target.joint.constrain(position)[0])
    assert target.likelihood.compiled
    assert (found - target.likelihood.exact(target.joint.constrain(position)[0])).std() < 0.004


def test_no_tensor_waits_for_the_garbage_collector():
    visits = cohort("binary", 100)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        fit = quick(CASES["binary"].model, visits, method="ml")
        fit.predict(visits, times=[3]), fit.subject_effects(), fit.loo(), fit.check()
        gc.collect()
        waiting = sum(type(each) is torch.Tensor for each in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert waiting == 0


def test_a_graph_is_kept_only_if_it_reproduces_the_function(monkeypatch):
    def function(value):
        return value + 1, 2 * value

    for recorded, is_kept in ((function, True), (lambda value: (value, value), False)):
        replayed = replay.Replayed(function)
        monkeypatch.setattr(replayed, "_record", lambda slot, recorded=recorded: recorded)
        with nullcontext() if is_kept else pytest.warns(RuntimeWarning, match="No CUDA graph"):
            results = [replayed(torch.full((2,), float(step)))[0][0] for step in range(8)]
        assert results == list(range(1, 9))
        assert bool(replayed.graphs) == is_kept


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("case", CASES)
def test_a_gpu_replays_the_cpus_density(case):
    blueprint, integrator, start = prepare(*encode(CASES[case].model, cohort(case, 200)))
    on_cpu, on_gpu = (
        posterior.Posterior(integrator, blueprint.prior(), torch.device(each)) for each in ("cpu", "cuda")
    )
    for step in range(8):
        position = start + 0.1 * (step + torch.arange(4 * len(start))).view(4, -1).sin()
        found = [each.cpu() for each in on_gpu.value_and_gradient(position.cuda())]
        torch.testing.assert_close(found, list(on_cpu.value_and_gradient(position)), rtol=1e-4, atol=1e-2)
