"""CmdStan's NUTS on the paper's model. Its compile time is reported, and not counted."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from cmdstanpy import CmdStanModel
from common import arguments, report


def _children_seconds() -> float:
    return os.times().children_user + os.times().children_system


data, chains, warmup, draws = arguments()
seen, (size, _, q), covariates = data.pop("mask") > 0, data["design"].shape, data["covariates"].shape[1]
data |= {
    "N": size,
    "M": seen.sum(),
    "Q": q,
    "P": covariates,
    "spline": int(data["spline"]),
    "subject": seen.nonzero()[0] + 1,
}
data |= {"marker": data["marker"][seen], "design": data["design"][seen]}
start = {
    "beta": 4 * np.eye(q)[0],
    "Sigma": 0.25 * np.eye(q),
    "mu": 0,
    "precision": 2,
    "at_mean": -1,
    "on_own": np.zeros(q),
}
start |= {"on_variance": np.zeros(1 + data["spline"]), "b": np.zeros((size, q)), "u": np.zeros(size)}
with tempfile.TemporaryDirectory() as folder:
    model = CmdStanModel(
        stan_file=shutil.copy(Path(__file__).with_name("joint.stan"), folder), stanc_options={"O1": True}
    )
    compiling = _children_seconds()
    lengths = {"iter_warmup": warmup, "iter_sampling": draws}
    fit = model.sample(data, chains=chains, parallel_chains=1, inits=start, seed=1, show_progress=False, **lengths)
    seconds = _children_seconds() - compiling
    names = ["beta", "Sigma", "mu", "psi", "intercept", "on_own", "on_variance"] + ["on_covariates"] * data["spline"]
    kept = np.concatenate([fit.stan_variable(name).reshape(chains, draws, -1) for name in names], 2)
report(kept, seconds, cold_compile_s=compiling)
