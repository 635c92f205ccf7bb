"""How often intervals cover the truth where age goes with the subject effects, with and without effect covariates."""

import argparse
import os
import runpy
from pathlib import Path

import pandas as pd

import jvtorch as jv

SHARED = Path(os.environ.get("JVTORCH_SHARED", Path(__file__).resolve().parents[2] / "shared"))
MODEL = jv.JointModel("id", "y ~ t", random="t", time="t", outcome="w ~ level + b1 + log_variance + age")
TRUTH = pd.Series({"outcome[log_variance]": 1.0, "outcome[age]": 0.7})


def main() -> None:
    """Print each coefficient's mean estimate, and the number of intervals that cover it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=100)
    parser.add_argument("--method", default="svi")
    options, confounded = parser.parse_args(), runpy.run_path(str(SHARED / "cases/worlds.py"))["confounded"]
    rows = {}
    for seed in range(options.cohorts):
        for name, model in (("default", MODEL), ('"0"', MODEL.replace(effect_covariates="0"))):
            fit = model.fit(confounded(seed=seed), method=options.method, seed=seed, progress=False)
            table = fit.summary().loc[TRUTH.index]
            covered = TRUTH.between(table["2.5%"], table["97.5%"])
            rows[name, seed] = table[["mean"]].assign(covered=covered, both=covered.all(), converged=fit.converged)
    found = pd.concat(rows, names=["effect_covariates", "seed", "parameter"]).groupby(level=[0, 2])
    print(found.sum().assign(mean=found["mean"].mean()).round(3))


if __name__ == "__main__":
    main()
