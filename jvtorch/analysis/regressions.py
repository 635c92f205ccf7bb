"""Ordinary regressions of each family's outcome on a known design, by statsmodels."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
lazy from statsmodels.discrete.discrete_model import MNLogit, NegativeBinomial
lazy from statsmodels.duration.hazard_regression import PHReg
lazy from statsmodels.genmod import families
lazy from statsmodels.genmod.generalized_linear_model import GLM
lazy from statsmodels.miscmodels.ordinal_model import OrderedModel


def regress(
    family: str, design: np.ndarray, outcome: np.ndarray, exposure: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Estimates and standard errors, each (columns, predictors); NaN where no maximum exists.

    `exposure` (subjects, e) holds offsets, or entries and times. Ordinal and survival designs have no intercept.
    """
    predictors = int(outcome.max(initial=1)) if family == "nominal" else 1
    nothing = np.full((design.shape[1], predictors), np.nan)
    if len(design) <= design.shape[1] or design.shape[1] == 0:
        return nothing, nothing
    if family in ("ordinal", "survival"):
        design = design - design.mean(0)
    orthonormal, triangle = np.linalg.qr(design)  # uncentred columns would defeat the solver's rank test
    if (np.abs(triangle.diagonal()) <= 1e-11 * np.linalg.norm(design, axis=0)).any():
        return nothing, nothing
    root, columns = len(design) ** 0.5, design.shape[1]
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            found = _MODELS[family](outcome, root * orthonormal, exposure, weights)
            converged = getattr(found, "converged", True) and getattr(found, "mle_retvals", {}).get("converged", True)
            covariance = found.cov_params()
        except np.linalg.LinAlgError, ValueError:
            return nothing, nothing
        size, back = columns * predictors, np.kron(np.eye(predictors), root * np.linalg.inv(triangle))
        estimate = np.ravel(found.params, "F")[:size]
        if not converged or len(estimate) < size or (family != "gaussian" and getattr(found, "deviance", 1) < 1e-6):
            return nothing, nothing
        se = np.sqrt(np.diag(back @ covariance[:size, :size] @ back.T))
        return (back @ estimate).reshape(predictors, -1).T, se.reshape(predictors, -1).T


def _glm(distribution: str, link: str) -> Callable[..., Any]:
    def fit(outcome: np.ndarray, design: np.ndarray, exposure: np.ndarray, weights: np.ndarray | None) -> Any:
        family = getattr(families, distribution)(getattr(families.links, link)())
        model = GLM(outcome, design, family, offset=exposure.sum(1), var_weights=weights)
        return model.fit(cov_type="nonrobust" if weights is None else "HC0")

    return fit


def _negative_binomial(outcome: np.ndarray, design: np.ndarray, exposure: np.ndarray, weights: None) -> Any:
    return NegativeBinomial(outcome, design, offset=exposure.sum(1)).fit(disp=False, maxiter=200)


def _ordinal(outcome: np.ndarray, design: np.ndarray, exposure: np.ndarray, weights: None) -> Any:
    return OrderedModel(outcome, design, distr="logit").fit(method="bfgs", disp=False, maxiter=200)


def _nominal(outcome: np.ndarray, design: np.ndarray, exposure: np.ndarray, weights: None) -> Any:
    return MNLogit(outcome, design).fit(disp=False)


def _cox(outcome: np.ndarray, design: np.ndarray, exposure: np.ndarray, weights: None) -> Any:
    # statsmodels counts a subject as at risk at its very entry.
    return PHReg(exposure[:, 1], design, outcome, np.nextafter(exposure[:, 0], np.inf)).fit()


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
