"""Under `device="auto"` a GPU must earn its place: it has to agree with the CPU, and not fail."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jvtorch.density.renewed import PointsPosterior, posterior_of
from jvtorch.errors import first_line
from jvtorch.fitting.composite import AnyBlueprint
from jvtorch.runtime.agreement import agree
from jvtorch.runtime.devices import choose_device

CPU = torch.device("cpu")
CHECKED_SUBJECTS = 32


def on_working_device[Found](name: str | torch.device, run: Callable[[torch.device], Found]) -> Found:
    """A device that was asked for by name gets no second try."""
    device = choose_device(name)
    if name != "auto" or device == CPU:
        return run(device)
    try:
        return run(device)
    except (RuntimeError, AssertionError) as error:  # torch raises the second if it was built without CUDA
        warnings.warn(f"The GPU failed, so the fit runs on the CPU: {first_line(error)}", RuntimeWarning, stacklevel=2)
    return run(CPU)


def require_agreement(
    blueprint: AnyBlueprint, cohort: Any, position: Tensor, device: torch.device, by_points: bool
) -> None:
    """Compare the density and its gradient at a position (dimension,) with the CPU's, on a few subjects."""
    size = len(cohort.ids)
    integrator = blueprint.integrator(
        cohort.select(np.arange(size) % math.ceil(size / CHECKED_SUBJECTS) == 0), by_points=by_points
    )

    def evaluate(where: torch.device) -> list[Tensor]:
        posterior = posterior_of(integrator, blueprint.prior(), where)
        if isinstance(posterior, PointsPosterior):
            posterior.centre_on(position.to(where))
        return [each.cpu() for each in posterior.value_and_gradient(position.to(where)[None])]

    if not agree(evaluate(device), evaluate(CPU)):
        raise RuntimeError("its density differs from the CPU's.")
