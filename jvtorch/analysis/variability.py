"""The variability effect: a subject at the 90th percentile of the log variance, against one at the 10th."""

from typing import Any, NamedTuple

import numpy as np
import torch

from jvtorch.analysis.contrasts import Contrasts
from jvtorch.fitting.result import Result
from jvtorch.formulas.composite import Composite, Model
from jvtorch.formulas.terms import VARIANCE_NAMES, variables

PERCENTILES = (0.9, 0.1)


class Read(NamedTuple):
    """A latent name in an outcome's formula."""

    name: str
    marker: int
    word: str  # the name within the marker, or the function around it


def read_latents(model: Model, place: int) -> list[Read]:
    """Those of one outcome."""
    part = [*model.outcomes.values()][place]
    names = filter(part.is_latent, variables(part.outcome_terms))
    return [Read(name, *(model.find(name) if isinstance(model, Composite) else (0, name))) for name in names]


def variability_terms(model: Model) -> list[tuple[int, Read]]:
    """One for each outcome and each marker whose variance it has, with the outcome's place."""
    found: dict[tuple[int, int], Read] = {}
    for place in range(len(model.outcomes)):
        for each in (each for each in read_latents(model, place) if each.word in VARIANCE_NAMES):
            found.setdefault((place, each.marker), each)
    return [(place, each) for (place, _), each in found.items()]


class Effect(NamedTuple):
    """On the scale of the outcome's linear predictor."""

    outcome: int
    marker: int
    term: str
    level: str  # the class, for a nominal outcome
    estimate: float
    low: float
    high: float
    sds: tuple[float, float]  # the two subjects' residual SDs
    held: dict[str, Any]  # see `Contrasts.held`

    @property
    def is_clear(self) -> bool:
        """Whether its interval leaves out zero."""
        return self.low > 0 or self.high < 0


def variability_effects(result: Result) -> list[Effect]:
    """Of each of `variability_terms`."""
    found = []
    for place, (name, marker, _) in variability_terms(result.blueprint.encoding.model):
        contrasts = Contrasts(result, [*result.outcomes][place])
        values = contrasts.quantiles(name, PERCENTILES)
        high, low = np.exp(contrasts.latents[name].inverse(torch.from_numpy(values)).numpy() / 2).tolist()
        rows = contrasts.differences([{name: values[0]}], {name: values[1]})[0].tolist()
        levels = contrasts.encoding.outcome_levels[1:] if len(rows) > 1 else [""]
        for level, (estimate, lower, upper) in zip(levels, rows, strict=True):
            found.append(
                Effect(place, marker, name, level, estimate, lower, upper, (high, low), contrasts.held([name], {}))
            )
    return found
