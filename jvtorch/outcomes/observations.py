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

    @classmethod
    def of(cls, value: Any, offset: Any = 0.0, entry: Any = 0.0, time: Any = 1.0) -> Observations:
        """From arrays or numbers."""
        fields = (torch.tensor(each) if not isinstance(each, Tensor) else each for each in (value, offset, entry, time))
        return cls(*torch.broadcast_tensors(*(each.double() for each in fields)))

    @property
    def known(self) -> Tensor:
        """Whether each subject's outcome counts."""
        return self.value.isfinite()

    @property
    def can_be_drawn(self) -> Tensor:
        """Whether all but the value is known."""
        return (self.offset + self.entry + self.time).isfinite()

    def select(self, index: Any) -> Observations:
        """Some of the subjects."""
        return Observations(*(field[index] for field in self))

    def harmless(self) -> Observations:
        """With values that every family can take in place of the unknown."""
        rest = (own.where(self.can_be_drawn, plain) for own, plain in zip(self[1:], (0, 0, 1), strict=True))
        return Observations(self.value.nan_to_num(0), *rest)

    def arrays(self) -> Any:
        """The same, of NumPy arrays."""
        return Observations._make(field.numpy() for field in self)
