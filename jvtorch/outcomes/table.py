"""The outcome families, by the name that `family` takes."""

from pkgutil import resolve_name

from jvtorch.outcomes.base import Family

_CLASSES = {
    "binary": "binary:Binary",
    "probit": "binary:Probit",
    "cloglog": "cloglog:ComplementaryLogLog",
    "ordinal": "ordinal:Ordinal",
    "nominal": "nominal:Nominal",
    "gaussian": "gaussian:GaussianOutcome",
    "poisson": "counts:Poisson",
    "negative_binomial": "counts:NegativeBinomial",
    "survival": "survival.family:Survival",
}
FAMILIES: dict[str, type[Family]] = {name: resolve_name(f"jvtorch.outcomes.{path}") for name, path in _CLASSES.items()}
