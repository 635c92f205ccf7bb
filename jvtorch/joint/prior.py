"""The prior of all the blocks together."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jvtorch.errors import InputError, require_known
from jvtorch.joint.ordered import Ordered
from jvtorch.outcomes.table import FAMILIES
from jvtorch.parameters.blocks import BlockPrior, Fields, Labels, Population
from jvtorch.parameters.prefixes import split_prefix
from jvtorch.parameters.priors import ON_THE_LINE, WITH_HALVES, Choice, StandardT, group_of

OWN_GROUPS = [group for family in FAMILIES.values() for group in family.default_priors]
# Those that a model may lack.
MARKER_GROUPS = ("marker_df", "marker_stray", "transform", "log_between_variance", "residual_corr")
GROUPS = {  # and the families of prior that each takes
    "mean": ON_THE_LINE,
    "log_variance": ON_THE_LINE,
    "effect_mean": ON_THE_LINE,
    "marker_df": ("gamma", *WITH_HALVES),
    "marker_stray": WITH_HALVES,
    "marker_cutpoint": (),
    "transform": WITH_HALVES,
    "log_between_variance": ON_THE_LINE,
    "covariance": ("inverse_wishart",),
    "random_sd": (*WITH_HALVES, "gamma_precision"),
    "random_corr": ("lkj",),
    "residual_corr": (*WITH_HALVES, "lkj"),
    "outcome": ON_THE_LINE,
} | dict.fromkeys(OWN_GROUPS, WITH_HALVES)


def parse_priors(priors: Mapping[str, str]) -> dict[str, Choice]:
    """Check each prior's spelling, numbers and kind. Parameter names are checked once there are data."""
    require_known("prior name", [group_of(str(key)) for key in priors], GROUPS)
    return {key: Choice.parse(key, text, GROUPS[group_of(key)]) for key, text in priors.items()}


class Prior(NamedTuple):
    """A density over the population's parameters in working units."""

    blocks: tuple[BlockPrior, ...]
    standard: StandardT  # theirs as one, since each tensor operation costs more than its arithmetic

    @classmethod
    def build(cls, choices: Mapping[str, Choice], joint: Ordered, labels: Labels) -> Prior:
        """Combine the user's priors with the defaults for the rest."""
        names = [each.name for each in joint.parameters(labels)]
        split = [split_prefix(name) for name in names]
        groups = [prefix + group_of(name) for prefix, name in split if not name.startswith("random_corr")]
        require_known("prior name", choices, dict.fromkeys([*names, *(name for _, name in split), *groups, *GROUPS]))
        for key in choices:
            if group_of(key) in (*MARKER_GROUPS, *OWN_GROUPS) and group_of(key) not in map(group_of, names):
                raise InputError(f"This model has no {key}, so it cannot have a prior.")
        blocks = tuple(block.prior(choices, block.parameters(labels)) for block in joint.blocks)
        return cls(blocks, StandardT.join([block.standard for block in blocks]))

    def widened(self, factor: float) -> Prior:
        """With the scale of each normal or t prior multiplied."""
        whitening, offset, freedom = self.standard
        return self._replace(standard=StandardT(whitening / factor, offset / factor, freedom))

    def log_density(self, population: Population) -> Tensor:
        """(chains,), up to a constant."""
        terms = [block.terms(population) for block in self.blocks]
        values = torch.cat([each for numbers, _ in terms for each in numbers], 1)
        return sum((each for _, further in terms for each in further), self.standard.log_density(values))

    def draw(self, count: int, random: np.random.Generator) -> Population:
        """Independent draws."""
        found: Fields = {}
        for block in self.blocks:
            block.draw(count, random, found)
        return Population.of(found)
