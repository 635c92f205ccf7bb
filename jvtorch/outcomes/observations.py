"""What is seen of each subject's outcome."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Observations(NamedTuple):
    """Each field is (subjects,), with NaN for what is unknown."""

    value: Tensor  # a number, a class's place, or 1 for an event; unknown too where a covariate is
    offset: Tensor  # of the linear predictor
    entry: Tensor  # when follow-up begins
    time: Tensor  # when it ends
    unseen: Tensor  # how long before `time` an event may have happened
    stratum: Tensor  # the place of the subject's baseline

    @classmethod
    def of(
        cls, value: Any, offset: Any = 0.0, entry: Any = 0.0, time: Any = 1.0, unseen: Any = 0.0, stratum: Any = 0.0
    ) -> Observations:
        """From arrays or numbers."""
        given = value, offset, entry, time, unseen, stratum
        fields = (each if isinstance(each, Tensor) else torch.tensor(each) for each in given)
        return cls(*torch.broadcast_tensors(*(each.double() for each in fields)))

    @property
    def known(self) -> Tensor:
        """Whether each subject's outcome counts."""
        return self.value.isfinite()

    @property
    def can_be_drawn(self) -> Tensor:
        """Whether all but the value is known."""
        return (self.offset + self.entry + self.time + self.stratum).isfinite()

    def select(self, index: Any) -> Observations:
        """Some of the subjects."""
        return Observations(*(field[index] for field in self))

    def harmless(self) -> Observations:
        """With values that every family can take in place of the unknown."""
        pairs = zip(self[1:], (0, 0, 1, 0, 0), strict=True)
        rest = (own.nan_to_num(0).where(self.can_be_drawn, plain) for own, plain in pairs)
        return Observations(self.value.nan_to_num(0), *rest)

    def arrays(self) -> Any:
        """The same, of NumPy arrays."""
        return Observations._make(field.numpy() for field in self)
