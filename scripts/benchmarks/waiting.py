"""The waits that a user meets: a first fit, a test of an effect, and the large models."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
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
    "y ~ year",
    random="year",
    time="year",
    outcome="Surv(years, died) ~ value(y) + log_variance",
    distribution="student_t",
    baseline="weibull",
)
HEAVY_VALUES = {  # like log bilirubin's in `jv.examples.pbc_like`
    "mean[Intercept]": 0.5,
    "mean[year]": 0.19,
    "log_variance[Intercept]": -2.6,
    "marker_df": 5,
    "random_sd[b0]": 1.0,
    "random_sd[b1]": 0.18,
    "random_sd[log_variance]": 0.8,
    "random_corr[b0,b1]": 0.5,
    "random_corr[b0,log_variance]": 0.4,
    "random_corr[b1,log_variance]": 0.5,
    "outcome[value(y)]": 1.0,
    "outcome[log_variance]": 0.3,
    "baseline[Intercept]": -4.0,
    "baseline[shape]": 1.1,
}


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
        people = pd.DataFrame({"id": np.arange(size), "years": np.random.default_rng(1).uniform(4, 14, size)})
        design = people.merge(pd.DataFrame({"year": [0, 0.5, *range(1, 14)]}), how="cross").query("year < years")
        meter, visits = Meter(), HEAVY.simulate(design, HEAVY_VALUES, seed=1).dropna()
        fit = meter("fit", partial(HEAVY.fit, visits, method=method, compile=1, **QUIET))
        table = fit.summary()
        worst = ((table["mean"] - pd.Series(HEAVY_VALUES)).abs() / table["sd"]).max()
        rows[size] = meter.rows["fit"] | {"converged": float(fit.converged), "worst error, in SDs": worst}
    show(f"A Student-t marker with a current-value hazard, by {method}", pd.DataFrame(rows).T)
