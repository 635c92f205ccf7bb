"""Ordinary regressions of each family's outcome on a known design, by statsmodels."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy from statsmodels.discrete.discrete_model import MNLogit, NegativeBinomial
lazy from statsmodels.duration.hazard_regression import PHReg
lazy from statsmodels.genmod import families
lazy from statsmodels.genmod.generalized_linear_model import GLM
lazy from statsmodels.miscmodels.ordinal_model import OrderedModel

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
    family: str, design: np.ndarray, outcome: np.ndarray, exposure: np.ndarray, weights: np.ndarray | None = None
) -> Regression:
    """Maximum likelihood, with NaN for each coefficient that has no maximum.

    `exposure` (subjects, e) holds offsets, or entries and times. Ordinal and survival designs have no intercept.
    """
    predictors = int(outcome.max(initial=1)) if family == "nominal" else 1
    nothing = np.full((design.shape[1], predictors), np.nan)
    if design.shape[1] == 0:
        return Regression(nothing, nothing)
    if len(design) <= design.shape[1]:
        return Regression(nothing, nothing, "too few subjects have enough visits. Simplify `random` or the outcome")
    if family in ("ordinal", "survival"):
        design = design - design.mean(0)
    orthonormal, triangle = np.linalg.qr(design)  # uncentred columns would defeat the solver's rank test
    if (np.abs(triangle.diagonal()) <= 1e-11 * np.linalg.norm(design, axis=0)).any():
        return Regression(nothing, nothing, "the predictors are collinear among the subjects used. Drop a term")
    root, size = len(design) ** 0.5, design.shape[1] * predictors
    back = np.kron(np.eye(predictors), root * np.linalg.inv(triangle))
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            found = _MODELS[family](outcome, root * orthonormal, exposure, weights)
            working, covariance = np.ravel(found.params, "F"), found.cov_params()[:size, :size]
            step = found.normalized_cov_params @ found.model.score(working)
            estimate, step = ((back @ each[:size]).reshape(predictors, -1).T for each in (working, step))
        except np.linalg.LinAlgError, ValueError:
            return Regression(nothing, nothing, NO_MAXIMUM)
        se = np.sqrt(np.diag(back @ covariance @ back.T)).reshape(predictors, -1).T
        largest_se = np.sqrt(covariance.diagonal()).max() * root * np.abs(orthonormal).max()
    # The solvers' own flags miss a likelihood that rises without end. There Newton's next step stays near one
    # however long the search has run, until the curvature underflows.
    if family == "gaussian" or (np.abs(design @ step).max() < MOST_STEP and largest_se < MOST_SE):
        return Regression(estimate, se)
    reach = np.abs(design).max(0)[:, None]
    settled = (np.abs(step) * reach < SETTLED_STEP) & (se * reach < SETTLED_SE)
    return Regression(np.where(settled, estimate, np.nan), np.where(settled, se, np.nan), NO_MAXIMUM)


def _glm(distribution: str, link: str) -> Callable[..., Any]:
    def fit(outcome: np.ndarray, design: np.ndarray, exposure: np.ndarray, weights: np.ndarray | None) -> Any:
        family = getattr(families, distribution)(getattr(families.links, link)())
        model = GLM(outcome, design, family, offset=exposure.sum(1), var_weights=weights)
        return model.fit(cov_type="nonrobust" if weights is None else "HC0")

    return fit


def _negative_binomial(outcome: np.ndarray, design: np.ndarray, exposure: np.ndarray, weights: None) -> Any:
    poisson = _MODELS["poisson"](outcome, design, exposure, weights)
    if ((outcome - poisson.mu) ** 2).sum() <= outcome.sum():  # the maximum is on the boundary, at no overdispersion
        return poisson
    return NegativeBinomial(outcome, design, offset=exposure.sum(1)).fit(disp=False, maxiter=200)


def _ordinal(outcome: np.ndarray, design: np.ndarray, exposure: np.ndarray, weights: None) -> Any:
    return OrderedModel(outcome, design, distr="logit").fit(method="bfgs", disp=False, maxiter=200)


def _nominal(outcome: np.ndarray, design: np.ndarray, exposure: np.ndarray, weights: None) -> Any:
    return MNLogit(outcome, design).fit(disp=False)


def _cox(outcome: np.ndarray, design: np.ndarray, exposure: np.ndarray, weights: None) -> Any:
    # statsmodels counts a subject as at risk at its very entry.
    return PHReg(exposure[:, 1], design, outcome, np.nextafter(exposure[:, 0], np.inf), ties="efron").fit(maxiter=20)


_MODELS: dict[str, Callable[..., Any]] = {
    "binary": _glm("Binomial", "Logit"),
    "probit": _glm("Binomial", "Probit"),
    "gaussian": _glm("Gaussian", "Identity"),
    "poisson": _glm("Poisson", "Log"),
    "negative_binomial": _negative_binomial,
    "ordinal": _ordinal,
    "nominal": _nominal,
    "survival": _cox,
}
