"""The outcome families."""

from jvtorch.outcomes.base import Family
from jvtorch.outcomes.binary import Binary, Probit
from jvtorch.outcomes.counts import NegativeBinomial, Poisson
from jvtorch.outcomes.gaussian import GaussianOutcome
from jvtorch.outcomes.nominal import Nominal
from jvtorch.outcomes.ordinal import Ordinal
from jvtorch.outcomes.survival.family import Survival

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
