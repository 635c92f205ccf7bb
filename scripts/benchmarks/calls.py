"""The seconds and the extra peak memory of every public call, on fresh cohorts."""

import secrets
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import jvtorch as jv
from benchmarks.common import QUIET, SHARED, Meter, paper_cohort, peak_megabytes, show, write_config
from jvtorch.data.reading import read_cohort
from jvtorch.runtime.compiled import cache_directory

MODEL = jv.examples.PAPER_MODEL
GROWTH_TARGET = 12  # times the time, for ten times the subjects
MEMORY_TARGET = 4096  # MB beyond the input frame
CORES_TARGET = 1.7


def _after_fit(model: jv.JointModel, visits: pd.DataFrame, scratch: Path) -> dict[str, Callable[[jv.Fit], Any]]:
    marker = model.specification.marker_response.variables[0]
    positive = visits.assign(**{marker: visits[marker] - visits[marker].min() + 1})
    return {
        "subject_effects": jv.Fit.subject_effects,
        "check": jv.Fit.check,
        "effects": jv.Fit.effects,
        "contrast": lambda fit: fit.contrast({"sd": (2, 1)}),
        "print": str,
        "methods": jv.Fit.methods,
        "fitted": jv.Fit.fitted,
        "comparators": jv.Fit.comparators,
        "to_arviz": jv.Fit.to_arviz,
        "compare": lambda fit: jv.compare({"first": fit, "second": jv.Fit(fit.result, fit.cohort, fit.model)}),
        "cross_validate": lambda _: model.cross_validate(visits, folds=5, method="svi", **QUIET),
        "power_sensitivity": lambda _: model.power_sensitivity(positive, powers=[0.5, 1], method="svi", **QUIET),
        "robustness": lambda fit: fit.robustness(progress=False),
        "predict": lambda fit: fit.predict(visits),
        "loo": jv.Fit.loo,
        "simulate": lambda fit: fit.simulate(visits),
        "describe": lambda _: model.describe(visits),
        "two_stage": lambda _: model.two_stage(visits),
        "check_priors": lambda _: model.check_priors(visits),
        "report": lambda fit: fit.report(scratch / "report.html"),
        "save": lambda fit: fit.save(scratch / "fit.jvt"),
        "load": lambda _: jv.load(scratch / "fit.jvt"),
    }


def _time_cached(meter: Meter, name: str, call: Callable[[], Any]) -> Any:
    """A call that had to compile is timed again."""
    kernels, found = set(cache_directory().glob("*.pt2")), meter(name, call)
    return found if set(cache_directory().glob("*.pt2")) == kernels else meter(name, call)


def time_calls(model: jv.JointModel, visits: pd.DataFrame, scratch: Path) -> pd.DataFrame:
    """Every call on one cohort, each on a fit with nothing cached."""
    meter, folder = Meter(), scratch / secrets.token_hex(4)
    folder.mkdir()
    visits.to_csv(folder / "visits.csv", index=False)
    meter("read", lambda: jv.read(folder / "visits.csv"))
    meter("design", lambda: read_cohort(model.specification, visits, None))
    for method in ("ml", "svi", "hmc"):
        fit = _time_cached(meter, f"fit by {method}", partial(model.fit, visits, method=method, **QUIET))
    for name, call in _after_fit(model, visits, folder).items():
        _time_cached(meter, name, lambda call=call: call(jv.Fit(fit.result, fit.cohort, fit.model, (visits, None))))
    command = [*write_config(folder / "model.toml", model, folder / "visits.csv"), "--method", "svi"]
    commands = {
        "command: fit by svi": command,
        "command: again, with --robustness": [*command, "--robustness"],
        "command: --help": [sys.executable, "-m", "jvtorch", "--help"],
        "import": [sys.executable, "-c", "from jvtorch import JointModel"],
    }
    for name, command in commands.items():
        meter(name, partial(subprocess.run, command, capture_output=True))
        meter.rows[name]["MB"] = np.nan
    return meter.table()


def _warm_up(scratch: Path) -> None:
    """So that imports and compiling are not timed."""
    visits = paper_cohort(np.full(200, 8), 0)
    for method in ("ml", "svi", "hmc"):
        MODEL.fit(visits, method=method, compile=True, **QUIET).report(scratch / "report.html")
    MODEL.fit(visits, compile=True, chains=8, draws=4, **QUIET)


def _compile_for(model: jv.JointModel) -> None:
    model.fit(paper_cohort(np.full(500, 4), 0), method="svi", compile=True, **QUIET).summary()


def by_size(sizes: list[int], scratch: Path) -> None:
    """Every call at each size, with 8 visits a subject."""
    _warm_up(scratch)
    seed = secrets.randbits(16)
    tables = {size: time_calls(MODEL, paper_cohort(np.full(size, 8), seed), scratch) for size in sizes}
    table = pd.concat(tables, axis=1)
    seconds = table.xs("s", axis=1, level=1)
    table["most growth"] = (10 * (seconds / sizes).pct_change(axis=1) + 10).max(axis=1)
    show(
        f"Each call by subjects, seed {seed}. Tenfold growth should cost at most {GROWTH_TARGET} times the time.", table
    )


def by_shape(scratch: Path) -> None:
    """Short, long, very uneven and real series."""
    _warm_up(scratch)
    seed = secrets.randbits(16)
    shapes = {
        "2,000 x 3": np.full(2000, 3),
        "2,000 x 200": np.full(2000, 200),
        "2,000 x 5, one x 20,000": np.r_[[5] * 2000, 20_000],
    }
    tables = {name: time_calls(MODEL, paper_cohort(counts, seed), scratch) for name, counts in shapes.items()}
    if (path := SHARED / "data/paquid.csv").exists():
        model = jv.JointModel(
            "ID", "IST ~ age", random="age", time="age", until="agedem", outcome="dem ~ level + b1 + sd"
        )
        tables["paquid"] = time_calls(model, jv.read(path), scratch)
    show(f"Each call by the shape of the series, seed {seed}", pd.concat(tables, axis=1))


def by_family(cases: list[str], sizes: list[int], methods: list[str]) -> None:
    """Each family and structure."""
    seed, tables = secrets.randbits(16), {}
    for size in sizes:
        meter = Meter()
        for case, method in product(cases, methods):
            name = f"{case} by {method}"
            call = partial(
                jv.examples.CASES[case].model.fit, jv.examples.cohort(case, size, seed), method=method, **QUIET
            )
            fit = _time_cached(meter, name, call)
            meter.rows[name]["converged"] = float(fit.converged)
        tables[size] = meter.table()
    show(f"Each family and structure by subjects, seed {seed}", pd.concat(tables, axis=1))


def biobank(subjects: int, method: str) -> None:
    """One large fit with its checks and subject effects, and the peak memory of all three."""
    _compile_for(MODEL)
    meter, visits = Meter(), paper_cohort(np.full(subjects, 8), secrets.randbits(16))
    before, peaks = peak_megabytes(reset=True), []
    fit = meter(f"fit by {method}", lambda: MODEL.fit(visits, method=method, **QUIET))
    for call in (fit.check, fit.subject_effects):
        peaks.append(peak_megabytes())
        meter(call.__name__, call)
    peak = max(*peaks, peak_megabytes()) - before
    title = (
        f"{subjects:,} subjects; converged: {fit.converged}; peak {peak:,.0f} MB, and the target is {MEMORY_TARGET:,}"
    )
    show(title, meter.table())


def uneven() -> None:
    """One very long series among many short ones, with rows reduced once and at each evaluation."""
    meter = Meter()
    for name, model in {"": MODEL, ", variance covariate": MODEL.replace(variance="t")}.items():
        _compile_for(model)
        for shape, counts in {"100,000 x 4": [4] * 100_000, "and one x 20,000": [4] * 100_000 + [20_000]}.items():
            meter(shape + name, partial(model.fit, paper_cohort(np.array(counts), 1), method="svi", **QUIET))
    show("SVI with one long series", meter.table())


def cores(subjects: int) -> None:
    """Each heavy call on one thread and on two, which give the same numbers."""
    _compile_for(MODEL)
    seconds, visits = {}, paper_cohort(np.full(subjects, 8), secrets.randbits(16))
    for threads in (1, 2):
        torch.set_num_threads(threads)
        meter = Meter()
        for method in ("svi", "hmc"):
            fit = meter(f"fit by {method}", partial(MODEL.fit, visits, method=method, device="cpu", **QUIET))
        for call in (fit.subject_effects, fit.check, fit.loo):
            meter(call.__name__, call)
        seconds[threads] = meter.table()["s"]
    table = pd.DataFrame(seconds).assign(gain=seconds[1] / seconds[2])
    show(f"Seconds by threads for {subjects:,} subjects; the target is a gain of {CORES_TARGET}", table)
