"""What a subject's marker history and covariates say of its outcomes."""

import warnings

import numpy as np
import pandas as pd
import torch

from jvtorch.analysis.subject_effects import mean_and_interval, visit_counts
from jvtorch.data.composite import AnyCohort, AnyEncoding, competing_places, ignored_events
from jvtorch.data.reading import NOT_THE_CALLER
from jvtorch.errors import DataWarning
from jvtorch.fitting.result import OutcomeResult, Result
from jvtorch.integrals.base import Index, enough
from jvtorch.outcomes.base import Forecast

RISK_DRAWS, RISK_NODES = 200, 16


def risks(result: Result, cohort: AnyCohort, window: np.ndarray | None = None) -> pd.DataFrame:
    """Each subject's risks or expected outcomes, averaged over the posterior, with 95% intervals.

    For survival, `window` (subjects, 2) gives the time survived so far and the time that the risk runs to.
    """
    parts, groups = list(result.outcomes.values()), competing_places(result.blueprint.encoding)
    asked = [each.observations for each in cohort.outcomes]
    usable = [
        each.covariates.isfinite().all(1) & (each.observations.offset + each.observations.stratum).isfinite()
        for each in cohort.outcomes
    ]
    for group in groups:
        assert window is not None
        whole, (since, by) = torch.stack([usable[place] for place in group]).all(0), torch.from_numpy(window).T
        for place in group:
            usable[place], value = whole, (0 * since).where(whole, torch.nan)
            asked[place] = asked[place]._replace(value=value, entry=since, time=by, unseen=0 * since)

    def summarise(chunk: Index, *forecasts: Forecast) -> np.ndarray:
        pairs = zip(parts, forecasts, asked, strict=True)
        draws = [part.block.family.predict(own, seen.select(chunk).harmless()) for part, own, seen in pairs]
        return np.hstack([mean_and_interval(each) for own in draws for each in own])

    integrator = result.integrator(cohort.with_observations(asked), RISK_NODES)
    table = integrator.map_forecasts(summarise, result.population(enough(RISK_DRAWS, result.data.subjects)))
    names = [_columns(*item) for item in result.outcomes.items()]
    frame = pd.DataFrame(table, cohort.ids, [name for own in names for name in own])
    for own, is_usable in zip(names, usable, strict=True):
        frame.loc[~is_usable.numpy(), own] = np.nan
    if any(each.undetermined.any() for each in parts):  # the draws hold these still, so intervals would be too narrow
        frame.iloc[:, np.arange(table.shape[1]) % 3 > 0] = np.nan
    for group in groups:
        prefix = "".join([*result.outcomes][place] for place in group) * (len(groups) > 1)
        frame[f"{prefix}survival"] = (1 - frame[[names[place][0] for place in group]].sum(axis=1, skipna=False)).clip(0)
    if window is not None:
        frame = frame.assign(since=window[:, 0], by=window[:, 1])
    return pd.concat([frame, visit_counts(result, cohort)], axis=1)


def _columns(prefix: str, part: OutcomeResult) -> list[str]:
    levels, name = part.encoding.outcome_levels, "expected" if part.block.family.is_number else "risk"
    if not prefix and len(levels) <= 2:
        return [name, "2.5%", "97.5%"]
    names = [f"risk[{level}]" for level in levels] if len(levels) > 2 else [name]
    return [prefix + each + end for each in names for end in ("", "_lower", "_upper")]


def with_what_is_ignored(table: pd.DataFrame, encoding: AnyEncoding) -> pd.DataFrame:
    """A table of risks that says so, and warns, if some cause may have been taken for censoring."""
    if not (
        ignored := "; ".join(filter(None, (ignored_events(encoding, each) for each in competing_places(encoding))))
    ):
        return table
    warnings.warn(
        f"These risks ignore {ignored}: they are those of a world in which it never happens, and so are higher than "
        "the share who will have the event. For that share, give `outcome` a dictionary with a formula for each cause.",
        DataWarning,
        skip_file_prefixes=NOT_THE_CALLER,
    )
    return table.assign(ignores=ignored)
