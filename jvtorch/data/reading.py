"""Read a model's first data: refuse what cannot be right, and warn of what looks wrong."""

import contextlib
import warnings
from pathlib import Path

import pandas as pd

from jvtorch.data.cohort import Cohort, Encoding, encode_cohort
from jvtorch.data.frames import indexed_columns
from jvtorch.data.plausibility.clocks import clock_doubts
from jvtorch.data.plausibility.future import future_doubts
from jvtorch.data.plausibility.repeats import repeat_doubts
from jvtorch.data.plausibility.shared_ids import id_doubts
from jvtorch.data.plausibility.values import value_doubts
from jvtorch.errors import DataWarning
from jvtorch.formulas.specification import Specification

CHECKS = (repeat_doubts, id_doubts, value_doubts, clock_doubts, future_doubts)
NOT_THE_CALLER = (str(Path(__file__).parents[1]), contextlib.__file__.removesuffix(".py"))


def read_cohort(model: Specification, visits: pd.DataFrame, subjects: pd.DataFrame | None) -> tuple[Encoding, Cohort]:
    """`encode_cohort`, then each check, which raises or yields its warnings."""
    (encoding, cohort), frame = encode_cohort(model, visits, subjects), indexed_columns(visits, "visits", model.subject)
    for check in CHECKS:
        for message in check(model, cohort, frame):
            warnings.warn(message, DataWarning, skip_file_prefixes=NOT_THE_CALLER)
    return encoding, cohort
