"""Cross-validated accuracy of the predicted risks."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import logit

from jvtorch.analysis.comparators import logistic_regression
from jvtorch.analysis.prediction import risks
from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.errors import ConvergenceWarning, InputError, require_known
from jvtorch.fitting import fit_frozen
from jvtorch.options import Options, require_count
from jvtorch.pilot import prepare


def held_out_risks(encoding: Encoding, cohort: Cohort, folds: int, options: Options) -> pd.DataFrame:
    """Each subject's risk from a fit to the other folds. Folds are by subject, and balanced on the outcome."""
    if encoding.covariates is None:
        raise InputError("Cross-validation needs a model with an outcome.")
    outcome = cohort.outcome.numpy()
    require_count("folds", folds, 2, max(2, int(np.isfinite(outcome).sum())))
    random = np.random.default_rng(options.seed)
    fold = np.empty(len(outcome), int)
    fold[np.lexsort([random.random(len(outcome)), outcome])] = np.arange(len(outcome)) % folds
    # Units, knots and default priors are frozen from all the markers and covariates; no outcome value enters them.
    blueprint = prepare(encoding, cohort)[0]
    frame = pd.DataFrame({"fold": fold, "outcome": outcome, "risk": np.nan}, cohort.ids)
    for index in range(folds):
        result = fit_frozen(blueprint, cohort.select(fold != index), replace(options, seed=int(random.integers(2**32))))
        if result.problems:
            warnings.warn(
                f"Fold {index} has not converged: {'; '.join(result.problems)}.", ConvergenceWarning, stacklevel=4
            )
        held_out = cohort.select(fold == index)
        frame.loc[fold == index, "risk"] = risks(result, held_out, blueprint.reduce(held_out))["risk"].to_numpy()
    return frame.dropna()


def accuracy(predictions: pd.DataFrame) -> pd.DataFrame:
    """AUC, Brier score and calibration, with 95% intervals, from the columns `outcome` (0 or 1) and `risk`.

    Calibration is perfect at intercept 0 and slope 1. The AUC's standard error is DeLong's.
    """
    require_known("column", ["outcome", "risk"], predictions.columns)
    known = predictions[["outcome", "risk"]].dropna().astype(float)
    outcome, risk = known["outcome"], known["risk"]
    if set(outcome) != {0, 1} or not risk.between(0, 1).all():
        raise InputError("Accuracy needs outcomes of both 0 and 1, and risks between 0 and 1.")
    is_event = outcome == 1
    # The share of the other class that each subject outranks.
    beaten = (risk.rank() - risk.groupby(outcome).rank()) / np.where(is_event, (~is_event).sum(), is_event.sum())
    errors, linear, ones = (risk - outcome) ** 2, logit(risk.clip(1e-12, 1 - 1e-12).to_numpy()), np.ones(len(risk))
    intercept = logistic_regression(ones[:, None], outcome.to_numpy(), linear)
    slope = logistic_regression(np.column_stack([ones, linear]), outcome.to_numpy())
    rows = {
        "AUC": (beaten[is_event].mean(), np.hypot(beaten[is_event].sem(), beaten[~is_event].sem())),
        "Brier score": (errors.mean(), errors.sem()),
        "calibration intercept": (intercept[0][0], intercept[1][0]),
        "calibration slope": (slope[0][1], slope[1][1]),
    }
    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="measure"), ["estimate", "se"])
    table["2.5%"], table["97.5%"] = (table["estimate"] + sign * 1.959964 * table["se"] for sign in (-1, 1))
    table.loc[["AUC", "Brier score"]] = table.loc[["AUC", "Brier score"]].clip(0, 1)
    return table
