import dataclasses
import errno
import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from helpers import MODEL, quick
from write_format_files import fine_predictions

import jvtorch as jv
from jvtorch.density.posterior import Posterior
from jvtorch.fitting import run as fitting
from jvtorch.storage import checkpoint, resuming
from jvtorch.storage.schema import SCHEMA, Record

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jvt"


def stop_and_resume(model, visits, path, **options):
    """Stop after every single step. Returns the fit and the number of stops."""
    for stops in range(1000):
        try:
            return quick(model, visits, checkpoint=path, max_time=0, **options), stops
        except jv.Stopped:
            pass
    pytest.fail("the run makes no progress")


def test_hmc_stopped_at_every_step_gives_the_same_draws(small, path, hurried):
    fit, stops = stop_and_resume(MODEL, small, path, seed=None)
    assert stops == 20
    assert fit.draws.equals(quick(MODEL, small, seed=fit.seed).draws)


def test_svi_stopped_at_every_stage_gives_the_same_draws(paper, path):
    options = {"method": "svi", "compile": True, "draws": 500}
    fit, stops = stop_and_resume(jv.examples.PAPER_MODEL, paper, path, **options)
    assert stops >= 2
    assert fit.converged
    assert fit.draws.equals(quick(jv.examples.PAPER_MODEL, paper, **options).draws)


def test_more_draws_extend_a_run_and_fewer_lose_nothing(small, path, hurried, monkeypatch):
    longer = quick(MODEL, small, draws=20)
    quick(MODEL, small, draws=10, checkpoint=path)
    monkeypatch.setattr("jvtorch.fitting.run.find_modes", None)
    assert quick(MODEL, small, draws=20, checkpoint=path).draws.equals(longer.draws)
    assert len(quick(MODEL, small, draws=8, checkpoint=path).draws) == 64
    assert len(checkpoint.read(path).state.records) == 20


def test_the_node_rule_and_compile_choice_are_resumed(small, path, hurried, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jvtorch.integrals.base.Quadrature.tolerance", 2e-4)
        first = quick(MODEL, small, draws=8, checkpoint=path)
    second = quick(MODEL, small, draws=10, checkpoint=path, compile=True)
    assert second.result.run.rule.nodes == first.result.run.rule.nodes > 11
    assert not second.result.run.compiled


def test_a_checkpoint_from_another_kind_of_device_resumes(small, path, hurried):
    first = quick(MODEL, small, draws=8, checkpoint=path)
    saved = checkpoint.read(path)
    checkpoint.write(path, type(saved)(**vars(saved) | {"device": "cuda", "generator": saved.generator[:16]}))
    assert quick(MODEL, small, draws=12, checkpoint=path).result.draws[:, :8].equal(first.result.draws)


def test_ctrl_c_saves_first(small, path, hurried, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start out ignoring it
    evaluate, calls = Posterior.value_and_gradient, []

    def interrupting(*arguments):
        calls.append(path.exists())
        if sum(calls) == 35:
            signal.raise_signal(signal.SIGINT)
        return evaluate(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Posterior, "value_and_gradient", interrupting)
        quick(MODEL, small, checkpoint=path)
    assert checkpoint.read(path).state.records
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert quick(MODEL, small, checkpoint=path).draws.equals(quick(MODEL, small).draws)


def test_another_run_is_refused_and_never_overwritten(small, path, hurried):
    fit = quick(MODEL, small, checkpoint=path)
    before = path.read_bytes()
    others = {
        "differ in column 'y' of the visits": (MODEL, small.assign(y=small["y"] + 1e-9), {}),
        "differ in column 'w' of the subjects": (MODEL, small.assign(w=1 - small["w"]), {}),
        "300 visits of 60 subjects, not 299": (MODEL, small.iloc[1:], {}),
        "its correlate is 'coefficients', not 'all'": (MODEL.replace(correlate="all"), small, {}),
        "its prior for outcome is None": (MODEL.replace(priors={"outcome": "normal(0, 1)"}), small, {}),
        "its seed is 1, not 2": (MODEL, small, {"seed": 2}),
        "its chains is 8, not 2": (MODEL, small, {"chains": 2}),
        "its method": (MODEL, small, {"method": "svi"}),
    }
    for message, (model, visits, options) in others.items():
        with pytest.raises(jv.InputError, match=message):
            quick(model, visits, checkpoint=path, **options)
    with pytest.raises(jv.InputError, match="would destroy"):
        fit.save(path)
    with pytest.raises(jv.InputError, match="is a checkpoint"):
        jv.load(path)
    assert path.read_bytes() == before
    assert quick(MODEL, small.iloc[::-1].assign(unused=1), checkpoint=path).draws.equals(fit.draws)


def test_a_live_process_blocks_and_a_dead_one_does_not(small, path, hurried):
    lock = path.with_name(f".{path.name}.lock")
    code = f"import filelock, time\nwith filelock.FileLock({str(lock)!r}): print(flush=True); time.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(jv.InputError, match="Another running process"):
            quick(MODEL, small, checkpoint=path)
        other.kill()
    assert len(quick(MODEL, small, checkpoint=path).draws) == 96


def test_a_full_disk_keeps_the_last_checkpoint_and_the_run(small, path, hurried, monkeypatch):
    quick(MODEL, small, draws=8, checkpoint=path)
    before = path.read_bytes()

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert len(quick(MODEL, small, draws=12, checkpoint=path).draws) == 96
    assert path.read_bytes() == before
    assert not list(path.parent.glob("*.partial"))


@pytest.mark.parametrize(("every", "expected"), [(0, [0, *range(1, 21), 20]), (6.5, [0, 7, 14, 20]), (60, [0, 20])])
def test_saving_is_by_the_clock(every, expected, small, path, hurried, monkeypatch):
    """Each of the run's 20 steps takes a second."""
    clock, saved, run = SimpleNamespace(now=0), [], fitting.run_sampler

    def slow_steps(*arguments):
        for _ in run(*arguments):
            clock.now += 1
            yield

    monkeypatch.setattr(fitting, "run_sampler", slow_steps)
    monkeypatch.setattr(resuming, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(resuming.checkpoint, "write", lambda path, content: saved.append(clock.now))
    quick(MODEL, small, checkpoint=path, checkpoint_every=every)
    assert saved == expected


def test_the_schema_lists_every_field_that_is_not_rebuilt():
    rebuilt = {"design": {"terms"}, "outcome": {"predictor"}, "parameters": {"distribution"}}
    for name, record in SCHEMA.items():
        fields = getattr(record.kind, "_fields", None) or [each.name for each in dataclasses.fields(record.kind)]
        assert set(fields) == set(record.attributes.values()) | rebuilt.get(name, set()), name


def test_a_renamed_attribute_leaves_the_file_as_it_is(paper_fit, path, monkeypatch):
    paper_fit.save(path)
    renamed = NamedTuple("Renamed", [("in_float64", bool), ("points", int), ("fineness", int)])  # noqa: UP014
    monkeypatch.setitem(SCHEMA, "quadrature", Record(renamed, "double=in_float64 nodes=points fineness"))
    assert jv.load(path).result.run.rule.points == paper_fit.result.run.rule.nodes


def test_damage_is_reported(paper_fit, paper, path):
    paper_fit.save(path)
    whole = path.read_bytes()
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for content in (b"", whole[: len(whole) // 2], bytes(flipped), b"id,y\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(jv.InputError, match="damaged"):
            jv.load(path)
        with pytest.raises(jv.InputError, match="damaged"):
            quick(paper_fit.model, paper, checkpoint=path)
        assert path.read_bytes() == content


def rewrite_manifest(path, edit):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["jvtorch.json"] = edit(members["jvtorch.json"].decode())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_a_saved_fit_runs_no_code_and_a_newer_format_is_named(paper_fit, path):
    made = path.with_name("made")
    paper_fit.save(path)
    rewrite_manifest(path, lambda text: text.replace("y ~ t", f"y ~ I(open('{made}', 'w'))"))
    with pytest.raises(jv.InputError, match="'open'"):
        jv.load(path)
    assert not made.exists()
    rewrite_manifest(path, lambda text: json.dumps(json.loads(text) | {"format": 99}))
    with pytest.raises(jv.InputError, match="newer format"):
        jv.load(path)


def test_a_loaded_fit_is_the_same_and_holds_no_subject(small, path, hurried):
    small["id"] = small["id"].map("patient-{}".format)
    model = MODEL.replace(
        marker="I((y + 9) ** 0.7) ~ bs(t, df=3) + sex + cr(age, df=3, constraints='center')",
        random="poly(t, 1)",
        outcome="w ~ rcs(variance) + scale(age) * sex + level",
        time="t",
    )
    fit = quick(model, small)
    fit.save(path)
    loaded, patient = jv.load(path), small[small["id"] == "patient-7"]
    assert repr(loaded) == repr(fit)
    for call in (jv.Fit.summary, jv.Fit.effects, lambda each: each.predict(patient, times=[1, 3.5])):
        pd.testing.assert_frame_equal(call(loaded), call(fit), check_exact=True)
    with pytest.raises(jv.InputError, match=r"jv.load\(path, visits\)"):
        loaded.check()
    pd.testing.assert_frame_equal(jv.load(path, small).check(), fit.check())
    with pytest.raises(jv.InputError, match="fitted to other data"):
        jv.load(path, small.iloc[1:])
    with zipfile.ZipFile(path) as archive:
        assert b"patient-" not in archive.read("jvtorch.json")
        shapes = [np.load(archive.open(name)).shape for name in archive.namelist() if name.endswith(".npy")]
    assert not any({60, 300} & set(shape) for shape in shapes)


@pytest.mark.parametrize("version", range(1, checkpoint.FORMAT_VERSION + 1))
def test_every_format_version_opens(version, path, hurried):
    folder = FORMATS / str(version)
    visits = pd.read_csv(folder / "visits.csv")
    fit = jv.load(folder / "fit.jvt", visits)
    np.testing.assert_allclose(fit.summary()["mean"], pd.read_csv(folder / "expected_summary.csv")["mean"], rtol=1e-12)
    np.testing.assert_allclose(
        fit.predict(visits)["risk"], pd.read_csv(folder / "expected_risks.csv")["risk"], atol=1e-4
    )
    resumed = {}
    for method, draws in (("hmc", 14), ("svi", 100)):
        path.write_bytes((folder / f"{method}.jvt").read_bytes())
        resumed[method] = quick(fit.model, visits, checkpoint=path, method=method, draws=draws)
    np.testing.assert_allclose(resumed["hmc"].result.draws[:, :10], fit.result.draws, rtol=1e-9)
    assert ((resumed["svi"].summary()["mean"] - fit.summary()["mean"]).abs() < 1.5 * fit.summary()["sd"]).all()
    path.write_bytes((folder / "ml.jvt").read_bytes())
    found = quick(fit.model, visits, checkpoint=path, method="ml").log_likelihood
    assert found == pytest.approx(float((folder / "expected_likelihood.txt").read_text()), abs=1e-3)
    patient = pd.read_csv(folder / "patient.csv")
    for case, expected in pd.read_csv(folder / "expected_predictions.csv").to_numpy():
        assert jv.load(folder / f"{case}.jvt").predict(patient).iloc[0, 0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("version", range(2, checkpoint.FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["options", "several"])
def test_fits_by_points_open_in_every_format_that_has_them(version, name, path, hurried):
    folder = FORMATS / str(version) / "wider"
    visits = pd.read_csv(folder / "visits.csv")
    fit, expected = jv.load(folder / f"{name}.jvt", visits), pd.read_csv(folder / f"{name}.csv", index_col=0)
    np.testing.assert_allclose(fine_predictions(fit, visits), expected, atol=1e-3)
    path.write_bytes((folder / f"{name}.checkpoint.jvt").read_bytes())
    resumed = quick(fit.model, visits, checkpoint=path, draws=6)
    np.testing.assert_allclose(resumed.result.draws[:, :4], fit.result.draws, rtol=1e-9)


def test_ml_stopped_at_every_round_gives_the_same_fit(path):
    model, visits = jv.examples.CASES["ar1"].model, jv.examples.cohort("ar1", 150)
    fit, stops = stop_and_resume(model, visits, path, method="ml")
    assert stops > 0
    assert fit.draws.equals(quick(model, visits, method="ml").draws)
