"""R-hat, effective sample sizes and Pareto smoothing, from ArviZ, which is imported only when needed."""

import threading
import warnings
from typing import Any

import numpy as np
lazy from arviz_stats.base import array_stats

MAX_R_HAT = 1.01
MIN_ESS = 400
MAX_PARETO_K = 0.7
_filters = threading.Lock()  # the warning filters belong to the whole process


def _arviz(function: str, values: np.ndarray, **options: Any) -> Any:
    with _filters, warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return getattr(array_stats, function)(values, **options)


def chain_diagnostics(draws: np.ndarray) -> dict[str, np.ndarray]:
    """The summary's diagnostic columns, from draws (chains, draws, parameters)."""
    series = np.moveaxis(draws, 2, 0)
    spread = series.std((1, 2), keepdims=True)
    # ArviZ takes a range below 1e-15 for a constant, whatever the units.
    standard = (series - series.mean((1, 2), keepdims=True)) / np.where(spread > 0, spread, np.nan)
    halves = standard if len(draws) > 1 else np.concatenate(np.split(standard[..., draws.shape[1] % 2 :], 2, 2), 1)
    return {
        "mcse_mean": _arviz("mcse", standard) * spread[:, 0, 0],
        "ess_bulk": _arviz("ess", standard, method="bulk"),
        "ess_tail": _arviz("ess", standard, method="tail", prob=(0.05, 0.95)),
        "r_hat": _arviz("rhat", halves),
    }


def shortfall(diagnostics: dict[str, np.ndarray]) -> float:
    """Roughly how many times more draws convergence needs: at most 1 once it is reached."""
    ess = np.minimum(diagnostics["ess_bulk"], diagnostics["ess_tail"]).min()
    ratio = np.max([MIN_ESS / ess, (diagnostics["r_hat"].max() - 1) / (MAX_R_HAT - 1)])
    return float(np.nan_to_num(ratio, nan=np.inf))


def smooth_weights(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pareto-smoothed, normalised log weights along the last axis, and k-hat."""
    smoothed, pareto_k = _arviz("psislw", -log_weights)  # it takes log likelihoods, and negates them
    return smoothed, np.asarray(pareto_k)
