"""The outcome families."""

from jvtorch.density.families.base import Family
from jvtorch.density.families.binary import Binary, Probit
from jvtorch.density.families.counts import NegativeBinomial, Poisson
from jvtorch.density.families.gaussian import GaussianOutcome
from jvtorch.density.families.nominal import Nominal
from jvtorch.density.families.ordinal import Ordinal
from jvtorch.density.families.survival import Survival

FAMILIES: dict[str, type[Family]] = {
    "binary": Binary,
    "probit": Probit,
    "ordinal": Ordinal,
    "nominal": Nominal,
    "gaussian": GaussianOutcome,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "survival": Survival,
}
