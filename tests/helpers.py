import numpy as np
import pandas as pd
import torch
from scipy import stats

import jvtorch as jv
from jvtorch.data.reading import read_cohort
from jvtorch.density.posterior import Posterior
from jvtorch.fitting.preparing import prepare

MODEL = jv.JointModel("id", "y ~ t + sex", random="t", outcome="w ~ b0 + b1 + variance + age", correlate="coefficients")


def encode(model, visits, subjects=None):
    return read_cohort(model.specification, visits, subjects)


def posterior_of(model, visits, subjects=None):
    """The blueprint, the posterior and the search's start."""
    blueprint, integrator, start = prepare(*encode(model, visits, subjects))
    return blueprint, Posterior(integrator, blueprint.prior(), torch.device("cpu")), start


def quick(model, visits, subjects=None, **options):
    return model.fit(visits, subjects, **{"seed": 1, "progress": False} | options)


def by_ml(model, visits):
    return quick(model, visits, method="ml")


def assert_same_cohort(first, second):
    for name in ("counts", "marker", "fixed", "random", "covariates", "outcome"):
        np.testing.assert_array_equal(getattr(first, name), getattr(second, name), err_msg=name)


def ragged(counts, seed=0):
    """A design with these numbers of visits. A subject with none has one row without a marker."""
    random = np.random.default_rng(seed)
    ids = np.repeat(np.arange(len(counts)), np.maximum(counts, 1))
    visits = pd.DataFrame({"id": ids, "t": random.uniform(0, 4, len(ids)), "dose": random.normal(size=len(ids))})
    visits["z"] = random.normal(size=len(counts))[ids]
    return visits.assign(y=np.where(np.array(counts)[ids] > 0, 1.0, np.nan))


def assert_matches(found, expected):
    """Means within 4 Monte Carlo errors or a tenth of an SD, and SDs within 15%."""
    allowed = np.maximum(4 * np.hypot(found["mcse_mean"], expected["mcse_mean"]), 0.1 * expected["sd"])
    np.testing.assert_array_less((found["mean"] - expected["mean"]).abs(), allowed)
    np.testing.assert_allclose(found["sd"] / expected["sd"], 1, atol=0.15)


def new_subjects(draws, patient):
    """By plain NumPy: a new subject's (b0, b1, u) at each named draw, and its weight given the patient's markers."""
    names = ["b0", "b1", "log_variance"]
    correlation = np.tile(np.eye(3), (len(draws), 1, 1))
    for first, second in ((0, 1), (0, 2), (1, 2)):
        correlation[:, second, first] = draws[f"random_corr[{names[first]},{names[second]}]"]
    scores = np.linalg.cholesky(correlation) @ np.random.default_rng(0).normal(size=(len(draws), 3, 1))
    centre = draws[["mean[Intercept]", "mean[t]", "log_variance[Intercept]"]].to_numpy()
    b0, b1, u = (centre + draws[[f"random_sd[{name}]" for name in names]].to_numpy() * scores[..., 0]).T
    densities = [stats.norm.pdf(y, b0 + b1 * t, np.exp(u / 2)) for t, y in patient[["t", "y"]].to_numpy()]
    return (b0, b1, u), np.prod(densities, 0)


def drawn_effects(integrator, population, count, with_outcome, nodes=21):
    """Every draw of `map_effects`, (draws, subjects, q + 1)."""
    integrator = integrator._replace(rule=integrator.rule._replace(nodes=nodes))
    table = integrator.map_effects(lambda _, each: each.flatten(0, 1).transpose(0, 1), population, count, with_outcome)
    return torch.from_numpy(table).transpose(0, 1)
