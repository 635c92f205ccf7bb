"""What the peers' runners share: the paper's two models as padded arrays, and one line of output.

Each runner takes CSV CHAINS WARMUP DRAWS [FORM], and imports nothing of jvtorch.
"""

import json
import sys
from typing import Any

import numpy as np
import pandas as pd


def arguments() -> tuple[dict[str, Any], int, int, int]:
    """The data, chains, warm-up and draws. Covariates select the quadratic, spline model of the HRS analysis."""
    visits = pd.read_csv(sys.argv[1])
    spline = "educ" in visits
    subject, slot = pd.factorize(visits["id"])[0], visits.groupby("id").cumcount().to_numpy()
    first = visits.groupby("id", sort=False).first()
    marker, time, mask = np.zeros((3, subject.max() + 1, slot.max() + 1))
    marker[subject, slot], time[subject, slot], mask[subject, slot] = visits["y"], visits["t"], 1
    covariates = np.zeros((len(first), 0))
    if spline:
        covariates = pd.get_dummies(first[["educ", "race", "age_group", "male"]], drop_first=True).to_numpy(float)
    data = {
        "marker": marker,
        "design": time[..., None] ** np.arange(2 + spline),
        "mask": mask,
        "outcome": first["w"].to_numpy(),
        "covariates": covariates,
        "spline": spline,
        "coefficient_prior_sd": np.array([1.5, 3, 10] if spline else [10, 10], float),
        "prior_sd": 1.5 if spline else 10.0,
    }
    chains, warmup, draws = map(int, sys.argv[2:5])
    return data, chains, warmup, draws


def report(draws: np.ndarray, seconds: float, **extra: float) -> None:
    """Print the worst diagnostics of draws (chains, draws, population parameters) as JSON."""
    from arviz_stats.base import array_stats

    series = np.moveaxis(draws, 2, 0)
    worst = {
        "bulk_ess": array_stats.ess(series).min(),
        "tail_ess": array_stats.ess(series, method="tail", prob=(0.05, 0.95)).min(),
        "r_hat": array_stats.rhat(series).max(),
    }
    print(json.dumps({name: float(value) for name, value in (worst | extra | {"cpu_s": seconds}).items()}))
