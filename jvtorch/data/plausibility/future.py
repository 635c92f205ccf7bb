"""Predictors of a hazard that were not yet known when the subject came to be at risk."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jvtorch.data.cohort import Cohort
from jvtorch.data.picks import Readings
from jvtorch.errors import InputError
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import source_column
from jvtorch.values.columns import label

ROUNDING = 1e-3  # of the median follow-up: a visit this close to entry is the entry visit


def future_doubts(model: Specification, cohort: Cohort, frame: pd.DataFrame) -> Iterator[str]:
    """Refuse first() and last() that see past entry, and doubt last() where a rate's exposure may have begun."""
    picks = {name: readings for name, readings in cohort.tables.picks.items() if _changes(readings)}
    picks = {name: readings for name, readings in picks.items() if name in model.subject_predictors}
    if model.has_follow_up:
        for name, readings in picks.items():
            _require_known_at_entry(model, cohort, name, readings)
    if model.until is not None:
        return
    if (entry := model.follow_up[0]) and any(name.startswith("last(") for name in entry.variables):
        yield (
            f"Entry at {entry.text} depends on the future: a visit is the last only once no other has followed, and "
            "the event is one reason for that. Start follow-up at a planned time, and give that time as `until`."
        )
    for name in picks:
        if model.offsets and name.startswith("last(") and source_column(name) != model.time:
            yield (
                f"{name} may date from after the events that are counted, and those followed for longer have had "
                f"longer to change (immortal-time bias). Use first({source_column(name)}), or give `until`, the time "
                "at which the count begins. For the total exposure, give a column with one value per subject."
            )


def _changes(readings: Readings) -> bool:
    """Whether a column changes within any subject, if only from unknown to known."""
    return bool((readings.values.groupby(readings.owner).nunique(dropna=False) > 1).any())


def _require_known_at_entry(model: Specification, cohort: Cohort, name: str, readings: Readings) -> None:
    (_, _, entry, end, *_), (_, owner, time) = cohort.observations.arrays(), readings.chosen(name)
    late = (time > entry[owner] + ROUNDING * np.nanmedian(end - entry)) & cohort.outcome.isfinite().numpy()[owner]
    if not late.any():
        return
    first, column = int(late.argmax()), source_column(name)
    if name.startswith("last"):
        cure = f"Write {column} alone, and the hazard takes its latest value at each time"
    else:
        cure = f"Start each follow-up when {column} is first known, with Surv(entry, time, event)"
    raise InputError(
        f"{name} comes from after entry for {len(np.unique(owner[late])):,} subjects: subject "
        f"{label(cohort.ids[owner[first]])} enters at {entry[owner[first]]:g}, and its value is from {model.time} = "
        f"{time[first]:g}. Only those who survive can show a later value, which biases the hazard ratios "
        f"(immortal-time bias). {cure}; or give a column with each subject's {column} at entry, "
        "empty where it was unknown."
    )
