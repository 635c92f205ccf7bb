"""Refuse data that cannot be right, and warn of those that look wrong."""

import contextlib
import warnings
from pathlib import Path

import pandas as pd

import jvtorch
from jvtorch.data.cohort import Cohort
from jvtorch.data.frames import indexed_columns
from jvtorch.data.plausibility.clocks import clock_doubts
from jvtorch.data.plausibility.future import future_doubts
from jvtorch.data.plausibility.repeats import repeat_doubts
from jvtorch.data.plausibility.shared_ids import id_doubts
from jvtorch.data.plausibility.values import value_doubts
from jvtorch.data.specification import Specification
from jvtorch.errors import DataWarning

CHECKS = (repeat_doubts, id_doubts, value_doubts, clock_doubts, future_doubts)
NOT_THE_CALLER = (str(Path(jvtorch.__file__).parent), contextlib.__file__.removesuffix(".py"))


def check_data(model: Specification, cohort: Cohort, visits: pd.DataFrame) -> None:
    """Check a model's first data, as read from the frame `visits`. Each check raises, or yields its warnings."""
    frame = indexed_columns(visits, "visits", model.subject)
    for check in CHECKS:
        for message in check(model, cohort, frame):
            warnings.warn(message, DataWarning, skip_file_prefixes=NOT_THE_CALLER)
