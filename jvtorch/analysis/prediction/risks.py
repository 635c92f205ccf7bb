"""What a subject's marker history and covariates say of its outcome."""

import numpy as np
import pandas as pd
import torch

from jvtorch.analysis.subject_effects import mean_and_interval
from jvtorch.data.cohort import Cohort
from jvtorch.fitting.result import Result
from jvtorch.integrals.base import Index, Integrator, enough
from jvtorch.outcomes.base import Forecast
from jvtorch.outcomes.observations import Observations

RISK_DRAWS = 200


def risks(
    result: Result,
    cohort: Cohort,
    integrator: Integrator,
    window: np.ndarray | None = None,
    owner: np.ndarray | None = None,
) -> pd.DataFrame:
    """Each subject's risks or expected outcome, averaged over the posterior, with 95% intervals.

    For survival, `window` (rows, 2) gives the time survived so far and the time that the risk runs to, and
    `owner` (rows,) each row's subject if those are not the cohort's own.
    """
    family, levels = result.blueprint.joint.outcome.family, result.blueprint.encoding.outcome_levels
    rows = slice(None) if owner is None else torch.from_numpy(owner)
    asked = cohort.observations if window is None else Observations.of(0, 0, *window.T)
    names = ["expected" if family.is_number else "risk", "2.5%", "97.5%"]
    if len(levels) > 2:
        names = [f"risk[{level}]{end}" for level in levels for end in ("", "_lower", "_upper")]

    def summarise(chunk: Index, forecast: Forecast) -> np.ndarray:
        return np.hstack(
            [mean_and_interval(draws) for draws in family.predict(forecast, asked.select(chunk).harmless())]
        )

    table = integrator.select(rows).map_forecasts(
        summarise, result.population(enough(RISK_DRAWS, result.data.subjects))
    )
    table[(cohort.covariates[rows].isnan().any(1) | ~asked.can_be_drawn).numpy()] = np.nan
    if result.undetermined.any():  # the draws hold these coefficients still, so intervals would be too narrow
        table[:, np.arange(table.shape[1]) % 3 > 0] = np.nan
    frame = pd.DataFrame(table, cohort.ids if owner is None else cohort.ids[owner], names)
    if window is not None:
        frame = frame.assign(survival=1 - frame["risk"], since=window[:, 0], by=window[:, 1])
    return frame.assign(visits=cohort.counts[rows].numpy())
