"""Predictions for held-out subjects."""

import numbers
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from jvtorch.analysis.prediction.predict import require_horizon
from jvtorch.analysis.prediction.risks import risks
from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.errors import ConvergenceWarning, InputError
from jvtorch.fitting.options import Options, require_count
from jvtorch.fitting.pilot import prepare
from jvtorch.fitting.run import fit_frozen
from jvtorch.outcomes.survival.kaplan_meier import censoring_curve

MOST_FOLDS = 1000


def held_out_risks(
    encoding: Encoding, cohort: Cohort, folds: int, options: Options, landmark: float | None, horizon: float | None
) -> pd.DataFrame:
    """Each subject's prediction from a fit to the other folds. Folds are by subject, and balanced on the outcome."""
    if encoding.covariates is None:
        raise InputError("Cross-validation needs a model with an outcome.")
    outcome = cohort.outcome.numpy()
    require_count("folds", folds, 2, min(MOST_FOLDS, max(2, int(np.isfinite(outcome).sum()))))
    random = np.random.default_rng(options.seed)
    fold = np.empty(len(outcome), int)
    fold[np.lexsort([random.random(len(outcome)), outcome])] = np.arange(len(outcome)) % folds
    known, window, frame = cohort, None, pd.DataFrame({"outcome": outcome}, cohort.ids)
    if encoding.model.has_follow_up:
        known, window, frame = _at_landmark(encoding, cohort, landmark, horizon)
    elif landmark is not None or horizon is not None:
        raise InputError("`landmark` and `horizon` are for a survival outcome.")
    elif len(encoding.outcome_levels) > 2:
        frame["outcome"] = pd.Categorical.from_codes(
            np.nan_to_num(outcome, nan=-1).astype(int), encoding.outcome_levels
        )
    # Units, knots and default priors are frozen from all subjects. No association with the outcome enters them.
    if window is None:
        blueprints = [prepare(encoding, cohort)[0]] * folds
    else:  # nor anything after a held-out subject's landmark
        limits = (np.where(fold == index, window[:, 0], np.inf) for index in range(folds))
        blueprints = [prepare(encoding, _followed_to(encoding, cohort, limit))[0] for limit in limits]
    parts = []
    for index, blueprint in enumerate(blueprints):
        result = fit_frozen(blueprint, cohort.select(fold != index), replace(options, seed=int(random.integers(2**32))))
        if result.problems:
            warnings.warn(
                f"Fold {index} has not converged: {'; '.join(result.problems)}.", ConvergenceWarning, stacklevel=4
            )
        held_out = known.select(fold == index)
        table = risks(result, held_out, result.integrator(held_out), None if window is None else window[fold == index])
        parts.append(table.filter(regex=r"^(risk|expected|risk\[.*\])$"))
    frame.insert(0, "fold", fold)
    return frame.join(pd.concat(parts)).dropna()


def _at_landmark(
    encoding: Encoding, cohort: Cohort, landmark: float | None, horizon: float | None
) -> tuple[Cohort, np.ndarray, pd.DataFrame]:
    """The cohort as known `landmark` after each entry, the windows to predict for, and what happened in them.

    Subjects censored within their window get no weight, and the rest the inverse of their chance of not being so.
    """
    (event, _, entry, time), tables = cohort.observations.arrays(), cohort.tables
    duration, name = np.where(np.isfinite(event), time - entry, np.nan), encoding.model.time
    since_entry = tables.visits[name].to_numpy() - entry[tables.owner] if name else np.zeros(len(tables.owner))
    if landmark is None:
        landmark = float(np.nanquantile(duration, 0.25)) if (since_entry > 0).any() else 0.0
    if not (isinstance(landmark, numbers.Real) and 0 <= landmark < np.nanmax(duration)):
        raise InputError(
            f"`landmark` is a time since entry, from 0 to below {np.nanmax(duration):g}; it is {landmark!r}."
        )
    present, left = duration > landmark, duration - landmark
    horizon = float(np.median(left[present])) if horizon is None else require_horizon(horizon)
    happened = (event > 0) & (left <= horizon)
    if not (present & happened).any() or not (present & ~happened & (left >= horizon)).any():
        raise InputError(
            f"With landmark={landmark:g} and horizon={horizon:g} there is no event, or nobody is followed to the end."
        )
    steps, remaining = censoring_curve(left[present], event[present])
    weight = (happened | (left >= horizon)) / remaining[steps.searchsorted(np.fmin(left, horizon))]
    frame = pd.DataFrame({"outcome": np.where(present, happened, np.nan), "weight": weight}, cohort.ids)
    window = np.nan_to_num(entry)[:, None] + [landmark, landmark + horizon]
    return _followed_to(encoding, cohort, window[:, 0]), window, frame.assign(landmark=landmark, horizon=horizon)


def _followed_to(encoding: Encoding, cohort: Cohort, limit: np.ndarray) -> Cohort:
    """The cohort, had each subject's visits and follow-up stopped at its `limit` (subjects,)."""
    if time := encoding.model.time:
        cohort = encoding.cohort(cohort.tables.known_at(time, limit))
    seen, stop = cohort.observations, torch.from_numpy(limit)
    return replace(
        cohort, observations=seen._replace(value=seen.value * (seen.time <= stop), time=seen.time.minimum(stop))
    )
