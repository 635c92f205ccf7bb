"""The waits that a user meets: a first fit, a test of an effect, and the large models."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pandas as pd

import jvtorch as jv
from benchmarks.common import QUIET, Meter, case_file, peers_model, show

FIRST_FIT_TARGET = 1.2  # times the uncompiled one
README_FIT = """
import jvtorch as jv
model = jv.JointModel(subject="id", marker="y ~ t", random="t", outcome="w ~ level + b1 + variance")
print(model.fit(jv.examples.paper_simulation(), seed=1, compile={}))
"""
HEAVY = jv.JointModel(
    "id",
    "log(bili) ~ year",
    random="year",
    time="year",
    outcome="Surv(years, status == 2) ~ value(bili) + log_variance",
    distribution="student_t",
    baseline="weibull",
)


def first_fit(scratch: Path) -> None:
    """The README's fit, each time in a fresh process, from caches that start empty."""
    meter, caches = Meter(), {name: str(scratch / name) for name in ("JVTORCH_CACHE", "TORCHINDUCTOR_CACHE_DIR")}

    def fit(choice: bool | None) -> None:
        command = [sys.executable, "-c", README_FIT.format(choice)]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | caches)

    def wait() -> None:
        while any(scratch.rglob("*.job")):
            time.sleep(0.2)

    meter("uncompiled", partial(fit, False))
    meter("first", partial(fit, None))
    meter("until the background has finished", wait)
    meter("repeat", partial(fit, None))
    show(f"A first fit; the target is {FIRST_FIT_TARGET} times the uncompiled one", meter.table()[["s"]])


def robustness(scratch: Path) -> None:
    """On the paper's simulation, on all the cores, once a first call has left its kernels in the cache."""
    fit, meter = peers_model("paper_simulation").fit(jv.read(case_file("paper_simulation", scratch)), **QUIET), Meter()
    fit.robustness(workers=1, progress=False)
    found = meter("robustness", partial(fit.robustness, progress=False))
    meter("the printed fit's quick checks", lambda: fit.failed_checks)
    show(f"{len(found.refits)} rival explanations; the target is a minute", meter.table()[["s"]])


def two_markers(subjects: int) -> None:
    """With two competing events, by HMC until converged."""
    model, meter = jv.examples.PBC_MODEL, Meter()
    visits = jv.examples.pbc_like(subjects, seed=1)
    model.fit(visits.query("id < 200"), compile=1, chains=2, draws=4, **QUIET)
    fit = meter("fit", partial(model.fit, visits, compile=1, **QUIET))
    show(f"{subjects:,} subjects, {len(visits):,} visits; converged: {fit.converged}", meter.table())


def heavy(sizes: list[int], method: str) -> None:
    """A Student-t marker with a current-value hazard."""
    rows = {}
    for size in sizes:
        meter, visits = Meter(), jv.examples.pbc_like(size, seed=1)
        fit = meter("fit", partial(HEAVY.fit, visits, method=method, compile=1, **QUIET))
        rows[size] = meter.rows["fit"] | {"converged": float(fit.converged)}
    show(f"A Student-t marker with a current-value hazard, by {method}", pd.DataFrame(rows).T)
