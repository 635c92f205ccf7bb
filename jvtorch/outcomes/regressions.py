"""Ordinary regressions of each family's outcome on a known design, by statsmodels."""

import warnings
from typing import NamedTuple

import numpy as np

from jvtorch.outcomes.base import Family
from jvtorch.outcomes.observations import Observations

MOST_STEP, MOST_SE = 0.03, 1e4  # of any subject's linear predictor, at a maximum
SETTLED_STEP, SETTLED_SE = 1e-3, 50  # of one column's part in it, where another's has no maximum
NO_MAXIMUM = (
    "the likelihood has no maximum, as when a predictor separates the outcomes or a group has no events. "
    "Merge rare levels, or drop the term"
)


class Regression(NamedTuple):
    """Estimates and standard errors, each (columns, predictors), and why any of them is NaN."""

    estimate: np.ndarray
    se: np.ndarray
    problem: str = ""


def regress(
    family: Family, design: np.ndarray, observations: Observations, weights: np.ndarray | None = None
) -> Regression:
    """Maximum likelihood, with NaN for each coefficient that has no maximum. A hidden intercept has no column."""
    seen = observations.arrays()
    predictors = min(family.predictors, int(seen.value.max(initial=1))) if family.predictors > 1 else 1
    nothing = np.full((design.shape[1], predictors), np.nan)
    if design.shape[1] == 0:
        return Regression(nothing, nothing)
    if len(design) <= design.shape[1]:
        return Regression(nothing, nothing, "too few subjects have enough visits. Simplify `random` or the outcome")
    if family.hides_intercept:
        design = design - design.mean(0)
    orthonormal, triangle = np.linalg.qr(design)  # uncentred columns would defeat the solver's rank test
    if (np.abs(triangle.diagonal()) <= 1e-11 * np.linalg.norm(design, axis=0)).any():
        return Regression(nothing, nothing, "the predictors are collinear among the subjects used. Drop a term")
    root, size = len(design) ** 0.5, design.shape[1] * predictors
    back = np.kron(np.eye(predictors), root * np.linalg.inv(triangle))
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            found = family.regress(root * orthonormal, seen, weights)
            working, covariance = np.ravel(found.params, "F"), found.cov_params()[:size, :size]
            step = found.normalized_cov_params @ found.model.score(working)
            estimate, step = ((back @ each[:size]).reshape(predictors, -1).T for each in (working, step))
        except np.linalg.LinAlgError, ValueError:
            return Regression(nothing, nothing, NO_MAXIMUM)
        se = np.sqrt(np.diag(back @ covariance @ back.T)).reshape(predictors, -1).T
        largest_se = np.sqrt(covariance.diagonal()).max() * root * np.abs(orthonormal).max()
    # The solvers' own flags miss a likelihood that rises without end. There Newton's next step stays near one
    # however long the search has run, until the curvature underflows.
    is_least_squares = family.is_number and not family.has_log_link
    if is_least_squares or (np.abs(design @ step).max() < MOST_STEP and largest_se < MOST_SE):
        return Regression(estimate, se)
    reach = np.abs(design).max(0)[:, None]
    settled = (np.abs(step) * reach < SETTLED_STEP) & (se * reach < SETTLED_SE)
    return Regression(np.where(settled, estimate, np.nan), np.where(settled, se, np.nan), NO_MAXIMUM)
