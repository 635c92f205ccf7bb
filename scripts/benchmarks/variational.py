"""SVI beside our own HMC, and beside Pyro's AutoNormal on the full model."""

import secrets
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import torch

import jvtorch as jv
from benchmarks.common import QUIET, Meter, case_file, peers_model, show

SHARE_OF_HMC_TARGET, TIMES_AUTONORMAL_TARGET = 0.2, 10
WINDOW, RATES = 250, (0.05, 0.01, 0.002)


def auto_normal(model: jv.JointModel, visits: pd.DataFrame) -> pd.DataFrame:
    """Adam at falling rates, each until a window's mean ELBO is no better than the last one's."""
    program, names = model.pyro_model(visits)
    with pyro.get_param_store().scope(), pyro.validation_enabled(False):
        torch.manual_seed(0)
        guide = pyro.infer.autoguide.AutoNormal(program)
        for rate in RATES:
            svi, losses = (
                pyro.infer.SVI(program, guide, pyro.optim.Adam({"lr": rate}), pyro.infer.Trace_ELBO()),
                [np.inf],
            )
            while len(losses) < 2 or losses[-1] < losses[-2]:
                losses.append(np.mean([svi.step() for _ in range(WINDOW)]))
        draws = pyro.infer.Predictive(program, guide=guide, num_samples=200, return_sites=["parameters"])()[
            "parameters"
        ]
    return (
        pd.DataFrame(draws.detach().reshape(200, -1), columns=names)
        .agg(["mean", "std"])
        .T.rename(columns={"std": "sd"})
    )


def compare(sizes: list[int], scratch: Path) -> None:
    """On the HRS-like cohort and on larger ones of its kind, on one thread. Errors are against HMC's posterior."""
    torch.set_num_threads(1)
    model, tables = peers_model("hrs_like"), {}
    cohorts = {"hrs_like": jv.read(case_file("hrs_like", scratch))}
    cohorts |= {f"{size:,}": jv.examples.hrs_like(size, secrets.randbits(16)) for size in sizes}
    model.fit(cohorts["hrs_like"], method="svi", **QUIET)
    for label, visits in cohorts.items():
        meter = Meter()
        found = {
            name: meter(name, partial(model.fit, visits, method=name, **QUIET)).summary() for name in ("hmc", "svi")
        }
        if label == "hrs_like":
            found["AutoNormal"] = meter("AutoNormal", partial(auto_normal, model, visits))
        exact = found.pop("hmc")
        for name, table in found.items():
            meter.rows[name]["share of HMC's time"] = meter.rows[name]["s"] / meter.rows["hmc"]["s"]
            meter.rows[name]["worst mean, in SDs"] = ((table["mean"] - exact["mean"]).abs() / exact["sd"]).max()
            meter.rows[name]["least SD ratio"] = (table["sd"] / exact["sd"]).min()
        tables[label] = meter.table()
    targets = f"{SHARE_OF_HMC_TARGET} of HMC's time, and {TIMES_AUTONORMAL_TARGET} times faster than AutoNormal"
    show(f"SVI; the targets are {targets}", pd.concat(tables))
