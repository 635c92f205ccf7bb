"""How often intervals cover the truth in cohorts with real ones' flaws, under the option that answers each."""

import argparse
import os
import runpy
from pathlib import Path
from typing import Any

import pandas as pd

import jvtorch as jv

SHARED = Path(os.environ.get("JVTORCH_SHARED", Path(__file__).resolve().parents[2] / "shared"))
MODEL = jv.JointModel("id", "y ~ t", random="t", time="t", outcome="w ~ b0 + b1 + log_variance")
EFFECT, WITH_AGE = {"outcome[log_variance]": 1.0}, {"outcome": "w ~ level + b1 + log_variance + age"}
STUDIES: dict[str, tuple[str, dict[str, Any], dict[str, float]]] = {  # the cohort, the model's changes and the truth
    "confounded": ("confounded", WITH_AGE, EFFECT | {"outcome[age]": 0.7}),
    "unadjusted": ("confounded", WITH_AGE | {"effect_covariates": "0"}, EFFECT | {"outcome[age]": 0.7}),
    "heavy_tails": ("heavy_tails", {"distribution": "student_t"}, EFFECT),
    "typos": ("typos", {"distribution": "contaminated"}, EFFECT),
    "typos_by_t": ("typos", {"distribution": "student_t"}, EFFECT),
    "ceiling": ("ceiling", {"limits": (None, 0.9)}, EFFECT),
    "skewed": ("skewed", {"transform": "spline"}, {"outcome[log_variance]": 0.0}),
    "current_value": (
        "current_value",
        {"outcome": "Surv(end, w) ~ value(y) + log_variance"},
        {"outcome[log_variance]": 0.0, "outcome[value(y)]": 1.3},
    ),
}


def main() -> None:
    """Print each coefficient's mean estimate, and the number of intervals that cover it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    parser.add_argument("--cohorts", type=int, default=100)
    parser.add_argument("--method", default="svi")
    options, worlds = parser.parse_args(), runpy.run_path(str(SHARED / "cases/worlds.py"))
    for name in options.studies:
        (world, changes, truth), rows = STUDIES[name], []
        for seed in range(options.cohorts):
            fit = MODEL.replace(**changes).fit(
                worlds[world](seed=seed), method=options.method, seed=seed, progress=False
            )
            table = fit.summary().loc[list(truth)]
            covered = pd.Series(truth).between(table["2.5%"], table["97.5%"])
            rows.append(table[["mean", "sd"]].assign(covered=covered, converged=fit.converged))
        found = pd.concat(rows).groupby(level=0)
        print(name, found.sum().assign(**found[["mean", "sd"]].mean()).round(3), sep="\n", flush=True)


if __name__ == "__main__":
    main()
