"""What goes wrong with a GPU, faked so that it is tested without one."""

import errno
from types import SimpleNamespace

import filelock
import pandas as pd
import pytest
import torch
from helpers import encode, quick
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import jvtorch as jv
from jvtorch.data.reading import read_cohort
from jvtorch.density.posterior import Density, Posterior
from jvtorch.density.renewed import PointsPosterior, posterior_of
from jvtorch.examples import CASES, MARKER_CASES, cohort
from jvtorch.fitting import card
from jvtorch.fitting.preparing import prepare
from jvtorch.inference import svi
from jvtorch.integrals import chunks, cohort_likelihood, shards
from jvtorch.integrals.points.integrand import Sites
from jvtorch.runtime import devices, replay
from jvtorch.storage.resuming import exclusive

MODEL, CPU = jv.examples.PAPER_MODEL, torch.device("cpu")


@pytest.fixture
def one_card(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the card is real")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


def test_a_card_that_cannot_start_gives_way_to_the_cpu_unless_it_was_asked_for(one_card, small, hurried):
    with pytest.warns(RuntimeWarning, match="The GPU failed, so the fit runs on the CPU"):
        found = quick(MODEL, small)
    pd.testing.assert_frame_equal(found.draws, quick(MODEL, small, device="cpu").draws)
    with pytest.raises((RuntimeError, AssertionError)):
        quick(MODEL, small, device="cuda")


@pytest.mark.parametrize("distribution", ["normal", "student_t"])
@pytest.mark.parametrize("fault", [1.0, 1.02, torch.nan])
def test_a_card_must_agree_with_the_cpu(small, monkeypatch, distribution, fault):
    def evaluate(self, position, batch=None):
        value, gradient = plain(self, position)
        return value, gradient * next(factors)

    encoding, subjects = encode(MODEL.replace(distribution=distribution), small)
    blueprint, _, start = prepare(encoding, subjects)
    plain, factors = Density.value_and_gradient, iter([fault, 1])
    monkeypatch.setattr(Density, "value_and_gradient", evaluate)
    if fault == 1:
        card.require_agreement(blueprint, subjects, start, CPU, False)
        assert next(factors, None) is None
        return
    with pytest.raises(RuntimeError, match="differs from the CPU's"):
        card.require_agreement(blueprint, subjects, start, CPU, False)


@pytest.mark.parametrize("fault", [1.02, torch.nan])
def test_a_cards_kernel_must_agree_with_the_plain_function(fault):
    def kernel(factor):
        return SimpleNamespace(function=plain, load=lambda announce: lambda values: plain(factor * values))

    def plain(values):
        return [values.sum(), values.log()]

    cohort, example = chunks.Chunked(None, None, 1, torch.device("meta")), (torch.arange(5.0),)
    assert cohort._compile(kernel(1.00001), example) is not plain
    with pytest.warns(RuntimeWarning, match="differs from the plain one"):
        assert cohort._compile(kernel(fault), example) is plain


def test_calls_are_sized_by_free_memory_and_halved_when_it_runs_out(small, monkeypatch):
    def cramped(coefficients, *others):
        if len(coefficients.log_variance) > 150:
            raise torch.OutOfMemoryError
        return plain(coefficients, *others)

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (5 * 10**9, 80 * 10**9))
    assert 2 * 10**9 < chunks.call_nodes(torch.device("cuda")) * chunks.GPU_BYTES_PER_NODE <= 5 * 10**9
    blueprint, integrator, start = prepare(*encode(MODEL, small))
    position, plain = start + 0.1 * torch.arange(400 * len(start)).view(400, -1).sin(), cohort_likelihood.kernel
    expected = Posterior(integrator, blueprint.prior(), CPU).value_and_gradient(position)
    monkeypatch.setattr(cohort_likelihood, "kernel", cramped)
    monkeypatch.setattr(cohort_likelihood, "THREAD_CHAINS", 400)
    target = Posterior(integrator, blueprint.prior(), CPU)
    target.likelihood.chunks.call_nodes = 2**22
    torch.testing.assert_close(target.value_and_gradient(position), expected, rtol=1e-4, atol=1e-3)
    assert target.likelihood.chunks.call_nodes < 2**22


def test_the_samplers_shape_gets_a_graph_after_the_search_has_filled_the_slots(monkeypatch):
    replayed = replay.Replayed(lambda value: (value + 1, 2 * value))
    monkeypatch.setattr(replayed, "_record", lambda slot: replayed.function)
    for chains in [1] * 40 + [11] * 6 + [16] * 100 + [1, 2, 3] * 6:
        replayed(torch.zeros(chains))
    assert set(replayed.graphs) == {(1,), (16,)}


def test_svi_replays_a_graph_and_takes_the_same_steps(small, monkeypatch):
    def recorded(self):
        self._replayed = replay.Replayed(self._evaluate)
        every.append(self._replayed)

    every, expected = [], quick(MODEL, small, method="svi", draws=400).draws
    monkeypatch.setattr(Density, "_record_afresh", recorded)
    monkeypatch.setattr(replay.Replayed, "_record", lambda self, slot: self.function)
    pd.testing.assert_frame_equal(quick(MODEL, small, method="svi", draws=400).draws, expected, rtol=1e-3, atol=1e-3)
    assert (svi.PARTICLES, len(expected.columns) - 2) in every[-1].graphs


@pytest.mark.parametrize("case", [*CASES, *MARKER_CASES, "competing"])
def test_a_gradient_copies_nothing_from_the_host(case):
    """A CUDA graph cannot record such a copy."""

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
            if any(each.is_meta for each in tensors) or options:
                copies.extend(function for each in tensors if each.is_cpu and each.dim())
            return function(*arguments, **options or {})

    def new_tensor(self, *arguments, **options):
        copies.append(arguments)
        return plain(self, *arguments, **options)

    if case == "competing":
        model, visits = jv.examples.PBC_MODEL, jv.examples.pbc_like(60, seed=1)
    else:
        model, visits = (CASES | MARKER_CASES)[case].model, cohort(case, 40)
    blueprint, integrator, start = prepare(*read_cohort(model.specification, visits, None))
    target, position = posterior_of(integrator, blueprint.prior(), torch.device("meta")), start[None].to("meta")
    if isinstance(target, PointsPosterior):
        for chunk in target.likelihood.chunks._chunks():
            size = target.joint.layout.varying
            chunk.sites = Sites(*(torch.ones(*[size] * axes, len(chunk.numbers), device="meta") for axes in (2, 1)))
    target.value_and_gradient(position)
    copies, plain = [], torch.Tensor.new_tensor
    with Watching(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "new_tensor", new_tensor)
        target.value_and_gradient(position)
    assert copies == []


@pytest.mark.parametrize("is_overall", [True, False])
def test_the_callers_tf32_is_off_inside_and_back_afterwards(is_overall):
    products = torch.backends.cuda.matmul
    with devices.isolated():  # which undoes what follows
        if is_overall:
            torch.set_float32_matmul_precision("high")
        else:
            products.fp32_precision = "tf32"
        with devices.isolated():
            assert (products.fp32_precision, products.allow_tf32) == ("ieee", False)
        assert products.fp32_precision == "tf32"
    assert products.fp32_precision != "tf32"


def test_processes_do_not_crowd_one_card(one_card, monkeypatch):
    assert devices.default_workers("auto") == 1
    assert "nccl" in shards.backend()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert shards.backend() == "gloo"


def test_a_file_system_without_locks_still_keeps_a_second_writer_out(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock, "FileLock", refuse)
    with exclusive(tmp_path / "run.jvt"), pytest.raises(jv.InputError, match="Another running process"):
        exclusive(tmp_path / "run.jvt").__enter__()
    assert list(tmp_path.iterdir()) == []
