"""A run's snapshot, and whoever keeps it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from jvtorch.density.renewed import PointsState
from jvtorch.fitting.composite import AnyBlueprint
from jvtorch.fitting.options import Options
from jvtorch.formulas.composite import Model
from jvtorch.inference.maximum import MaximumState
from jvtorch.inference.sampler import SamplerState
from jvtorch.inference.svi import VariationalState
from jvtorch.integrals.base import Quadrature

type State = SamplerState | VariationalState | MaximumState


@dataclass(frozen=True)
class Checkpoint:
    """A run in progress, or at its end."""

    blueprint: AnyBlueprint
    fingerprint: dict[str, str]  # of the data, by column
    method: str
    seed: int
    device: str  # the kind of device that `generator` belongs to
    generator: Tensor
    compile_from: float  # see `CheckedLikelihood`
    rule: Quadrature
    quadrature_error: float
    modes: int
    state: State
    points: PointsState | None = None


class Keeper:
    """Keeps nothing. `storage.resuming.FileKeeper` keeps a checkpoint."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def locked(self) -> AbstractContextManager[None]:
        """Keep other processes from the checkpoint."""
        return nullcontext()

    def load(self, model: Model, fingerprint: dict[str, str], device: torch.device) -> Checkpoint | None:
        """The saved run, if there is one."""
        return None

    def drive(self, steps: Iterator[None], snapshot: Callable[[], Checkpoint], show: Callable[[], object]) -> None:
        """Run `steps` to their end."""
        for _ in steps:
            show()
