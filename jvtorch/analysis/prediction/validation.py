"""Predictions for held-out subjects."""

import numbers
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from jvtorch.analysis.prediction.predict import require_horizon
from jvtorch.analysis.prediction.risks import risks, with_what_is_ignored
from jvtorch.data.composite import AnyCohort, AnyEncoding, competing_places
from jvtorch.errors import ConvergenceWarning, InputError
from jvtorch.fitting.options import Options, require_count
from jvtorch.fitting.preparing import prepare
from jvtorch.fitting.run import fit_frozen
from jvtorch.outcomes.survival.causes import first_events
from jvtorch.outcomes.survival.kaplan_meier import censoring_curve

MOST_FOLDS = 1000


def held_out_risks(
    encoding: AnyEncoding,
    cohort: AnyCohort,
    folds: int,
    options: Options,
    landmark: float | None,
    horizon: float | None,
) -> pd.DataFrame:
    """Each subject's prediction from a fit to the other folds. Folds are by subject, and balanced on the outcome."""
    if not encoding.outcomes:
        raise InputError("Cross-validation needs a model with an outcome.")
    outcome = cohort.outcome.numpy()
    require_count("folds", folds, 2, min(MOST_FOLDS, max(2, int(np.isfinite(outcome).sum()))))
    random = np.random.default_rng(options.seed)
    fold = np.empty(len(outcome), int)
    fold[np.lexsort([random.random(len(outcome)), outcome])] = np.arange(len(outcome)) % folds
    known, window, frame = cohort, None, pd.DataFrame({"fold": fold}, cohort.ids)
    for prefix, part, own in zip(encoding.model.outcomes, encoding.outcomes, cohort.outcomes, strict=True):
        values, levels = own.outcome.numpy(), part.outcome_levels
        codes = np.nan_to_num(values, nan=-1).astype(int)
        frame[f"{prefix}outcome"] = pd.Categorical.from_codes(codes, levels) if len(levels) > 2 else values
    if encoding.model.has_follow_up:
        window, frame = _at_landmark(encoding, cohort, frame, landmark, horizon)
        known = _followed_to(encoding, cohort, window[:, 0])
    elif landmark is not None or horizon is not None:
        raise InputError("`landmark` and `horizon` are for a survival outcome.")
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
        table = risks(result, known.select(fold == index), None if window is None else window[fold == index])
        parts.append(table.filter(regex=r"^(\w+\.)?(risk|expected|risk\[.*\])$"))
    frame = frame.join(pd.concat(parts))
    frame = (
        frame.dropna() if len(encoding.outcomes) == 1 else frame[frame.filter(regex=r"\.outcome$").notna().any(axis=1)]
    )
    return with_what_is_ignored(frame, encoding)


def _at_landmark(
    encoding: AnyEncoding, cohort: AnyCohort, frame: pd.DataFrame, landmark: float | None, horizon: float | None
) -> tuple[np.ndarray, pd.DataFrame]:
    """The windows to predict for, `landmark` after each entry, and `frame` with what happened in them.

    Subjects censored within their window get no weight, and the rest the inverse of their chance of not being so.
    A competing event is no censoring: it shows that the event did not come first.
    """
    groups, prefixes, name = competing_places(encoding), list(encoding.model.outcomes), encoding.model.time
    firsts = [first_events([cohort.outcomes[place].observations for place in group]).arrays() for group in groups]
    entry = np.nan_to_num(np.fmax.reduce([each.entry for each in firsts]))
    durations = [np.where(np.isfinite(each.value), each.time - each.unseen / 2 - entry, np.nan) for each in firsts]
    shortest = np.min(durations, axis=0)
    if landmark is None:
        is_late = name and any(
            (each.visits[name].to_numpy() > entry[each.owner]).any() for each in cohort.tables.markers
        )
        landmark = float(np.nanquantile(shortest, 0.25)) if is_late else 0.0
    if not (isinstance(landmark, numbers.Real) and 0 <= landmark < np.nanmax(shortest)):
        raise InputError(
            f"`landmark` is a time since entry, from 0 to below {np.nanmax(shortest):g}; it is {landmark!r}."
        )
    present = shortest > landmark
    horizon = float(np.median(shortest[present] - landmark)) if horizon is None else require_horizon(horizon)
    for group, first, duration in zip(groups, firsts, durations, strict=True):
        left = duration - landmark
        ended = (first.value > 0) & (left <= horizon)
        steps, remaining = censoring_curve(left[present], 1.0 * (first.value[present] > 0))
        weight = (ended | (left >= horizon)) / remaining[steps.searchsorted(np.fmin(left, horizon))]
        for number, prefix in enumerate((prefixes[place] for place in group), 1):
            happened = ended & (first.value == number)
            if not (present & happened).any() or not (present & ~ended & (left >= horizon)).any():
                raise InputError(
                    f"With landmark={landmark:g} and horizon={horizon:g} there is no {prefix.replace('.', ' ')}event, "
                    "or nobody is followed to the end."
                )
            frame[f"{prefix}outcome"] = np.where(frame[f"{prefix}outcome"].notna(), happened, np.nan)
            frame[f"{prefix}weight"] = weight
    return entry[:, None] + [landmark, landmark + horizon], frame[present].assign(landmark=landmark, horizon=horizon)


def _followed_to(encoding: Any, cohort: AnyCohort, limit: np.ndarray) -> AnyCohort:
    """The cohort, had each subject's visits and follow-up stopped at its `limit` (subjects,)."""
    cohort, stop = encoding.cohort(cohort.tables.known_at(encoding.model.time, limit)), torch.from_numpy(limit)
    seen = [each.observations for each in cohort.outcomes]
    for place in (place for group in competing_places(encoding) for place in group):
        own, is_over = seen[place], seen[place].time <= stop
        seen[place] = own._replace(value=own.value * is_over, time=own.time.minimum(stop), unseen=own.unseen * is_over)
    return cohort.with_observations(seen)
