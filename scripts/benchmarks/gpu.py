"""The GPU's tests and timings, in one short table."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import jvtorch as jv
from benchmarks.common import QUIET, ROOT, Meter, case_file, paper_cohort, peers_model, run_json, show

TIMES_NUMPYRO_TARGET = 20
SECONDS_TARGETS = {"svi": 10, "hmc": 60}  # for a million subjects on an H100; HMC's to a bulk ESS of 1,000


def run(subjects: int, peer_python: Path, scratch: Path, device: str = "cuda") -> None:
    """Each timing follows a first fit that compiles."""
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device.")
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", "gpu or off_its_device"], cwd=ROOT)
    meter, path = Meter(), case_file("hrs_like", scratch)
    fit = partial(peers_model("hrs_like").fit, jv.read(path), device=device, **QUIET)
    fit(method="svi")
    rate = meter("hrs_like", fit).summary()["ess_bulk"].min() / meter.rows["hrs_like"]["s"]
    # NumPyro takes the GPU if its JAX can. Its CPU seconds are then about those of the wall clock.
    peer = run_json("numpyro", peer_python, ROOT / "scripts/peers/run_numpyro.py", path, 2, 500, 500) or {}
    ratio = rate * peer["cpu_s"] / peer["bulk_ess"] if peer else np.nan
    rows = {"hrs_like, bulk ESS per second": (rate, np.nan)}
    rows[f"that, times NumPyro's on the {'GPU' if peer.get('on_gpu') else 'CPU'}"] = ratio, TIMES_NUMPYRO_TARGET
    visits, model = paper_cohort(np.full(subjects, 8), 1), jv.examples.PAPER_MODEL
    model.fit(visits.head(800_000), method="svi", device=device, **QUIET)
    for method, target in SECONDS_TARGETS.items():
        table = meter(method, partial(model.fit, visits, method=method, device=device, **QUIET)).summary()
        more = max(1, 1000 / table["ess_bulk"].min()) if method == "hmc" else 1
        rows[f"{subjects:,} subjects by {method}, seconds"] = more * meter.rows[method]["s"], target
    name = torch.cuda.get_device_name() if device == "cuda" else device
    show(
        f"{name}; the tests {'failed' if tests.returncode else 'passed'}", pd.DataFrame(rows, ["measured", "target"]).T
    )
