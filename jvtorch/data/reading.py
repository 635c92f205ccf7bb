"""Read a model's first data: refuse what cannot be right, and warn of what looks wrong."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from jvtorch.data.cohort import encode_cohort
from jvtorch.data.composite import AnyCohort, AnyEncoding, encode_composite
from jvtorch.data.composite_tables import as_the_data_need
from jvtorch.data.frames import indexed_columns
from jvtorch.data.plausibility.clocks import clock_doubts
from jvtorch.data.plausibility.future import future_doubts
from jvtorch.data.plausibility.repeats import repeat_doubts
from jvtorch.data.plausibility.shared_ids import id_doubts
from jvtorch.data.plausibility.values import value_doubts
from jvtorch.errors import DataWarning
from jvtorch.formulas.composite import Composite, Model

NOT_THE_CALLER = (str(Path(__file__).parents[1]), contextlib.__file__.removesuffix(".py"))


def read_cohort(model: Model, visits: pd.DataFrame, subjects: pd.DataFrame | None) -> tuple[AnyEncoding, AnyCohort]:
    """Encode the frames, then make each check, which raises or yields its warnings."""
    model, data = as_the_data_need(model, visits, subjects), (visits, subjects)
    encoding, cohort = encode_composite(model, *data) if isinstance(model, Composite) else encode_cohort(model, *data)
    for message in dict.fromkeys(_doubts(encoding, cohort, indexed_columns(visits, "visits", model.subject))):
        warnings.warn(message, DataWarning, skip_file_prefixes=NOT_THE_CALLER)
    return encoding, cohort


def _doubts(encoding: AnyEncoding, cohort: AnyCohort, frame: pd.DataFrame) -> Iterator[str]:
    for index, (part, own) in enumerate(zip(encoding.markers, cohort.markers, strict=True)):
        for check in (repeat_doubts, *[id_doubts] * (index == 0), value_doubts):
            yield from check(part.model, own, frame)
    for part, own in zip(encoding.outcomes, cohort.outcomes, strict=True):
        for check in (*[value_doubts] * (part is not encoding), clock_doubts, future_doubts):
            yield from check(part.model, own, frame)
