"""Survival outcomes that compete, as one time and the cause that ended it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from jvtorch.outcomes.observations import Observations
from jvtorch.outcomes.survival.kaplan_meier import follow_up_ends


class FollowUp[Part](NamedTuple):
    """The parts of each subject's time. A part is None where no subject has any."""

    end: Part | None  # the moment of an event that was seen
    free: Part | None  # from entry, for as long as the subject is known to have had no event
    unseen: Part | None  # in which an event happened
    before: Part | None  # entry


def first_events(causes: Sequence[Observations]) -> Observations:
    """Its value is the number of the cause, from 1, or 0 for censoring. It is known if any cause's is."""
    values = torch.stack([number * each.value for number, each in enumerate(causes, 1)])
    value = values.nansum(0).where(values.isfinite().any(0), torch.nan)
    return causes[0]._replace(value=value, stratum=torch.zeros_like(value))


def by_cause(first: Observations, causes: Sequence[Observations]) -> list[Observations]:
    """Undo `first_events`, for the subjects whose `causes` are known."""
    return [
        first._replace(value=(first.value == number).double().where(each.known, torch.nan), stratum=each.stratum)
        for number, each in enumerate(causes, 1)
    ]


def as_planned(first: Observations, random: np.random.Generator) -> Observations:
    """The `first_events` had none happened. An event hides when follow-up would have ended, so that is drawn."""
    seen = first._replace(value=first.value.clamp(max=1)).select(first.known)
    time = first.time.index_put((first.known,), torch.from_numpy(follow_up_ends(seen.arrays(), random)))
    return first._replace(value=0 * first.value, time=time, unseen=torch.zeros_like(time))
