"""Bring the records of a format-1 file to format 2. They keep their numbers."""

from typing import Any

import torch

from jvtorch.formulas.syntax import parse_terms
from jvtorch.formulas.terms import variables
from jvtorch.storage.format_1_formulas import upgrade_formulas
from jvtorch.storage.schema import Stored

NAMES = {
    "Result": "fit",
    "DataUsed": "data",
    "RunRecord": "run",
    "Specification": "model",
    "OutcomeCoding": "coding",
    "SamplerState": "hmc",
    "VariationalState": "svi",
    "MaximumState": "ml",
    "Family": "family none",
    "GaussianOutcome": "family gaussian",
    "NegativeBinomial": "family negative_binomial",
} | {name: f"family {name.lower()}" for name in ("Binary", "Probit", "Ordinal", "Nominal", "Poisson", "Survival")}


def upgrade(name: str, fields: dict[str, Any]) -> Stored:
    """One record, whose parts are upgraded already. Fields that format 2 lacks are never read."""
    match name:
        case "Specification":
            fields["effect_covariates"] = "0"
            if fields["outcome"] is None:
                fields |= {"family": "binary", "levels": None, "baseline": "spline"}
            elif fields["family"] == "survival" and fields["time"] is None:
                fields["time"] = False
        case "Encoding":
            upgrade_formulas(fields)
            fields |= {"time": _time(fields), "effect_covariates": None, "average_visit": None}
        case "Blueprint":
            floor = {
                "rounding": fields["rounding"],
                "heavily_tied": fields["heavily_tied"],
                "exact": fields["exact_floor"],
            }
            fields |= {"floor": Stored("floor", floor), "parameters": _parameters(fields | fields["maps"].fields)}
        case "Result":
            fields["cohort_spread"] = None
    return Stored(NAMES.get(name, name.lower()), fields)


def _time(encoding: dict[str, Any]) -> str | None:
    """The model's, or else the first number that changes within subjects."""
    model, varying = encoding["model"].fields, encoding["varying"]
    factors = {name for role in ("fixed", "random", "variance") for name in encoding[role].fields["levels"]}
    names = (name for name in variables(parse_terms(model["random"], "random")) + varying if name in varying)
    return model["time"] or next((name for name in names if name not in factors), None)


def _parameters(old: dict[str, Any]) -> Stored:
    def record(name: str, **fields: Any) -> Stored:
        return Stored(name, old | fields)

    twins, zeros, variance = old["twins"], old["twins"].new_zeros, old["variance_basis"]
    held, origin = twins.shape[1] + len(variance), old["log_variance_origin"] * (torch.arange(len(variance)) == 0)
    marker = record(
        "marker",
        mean=record("affine", basis=old["mean_basis"], origin=old["mean_origin"]),
        log_variance=record("affine", basis=variance, origin=origin),
        shifts=record(
            "shifts", pairs=(), basis=zeros(0, 0), loadings=zeros(0, len(twins) + 1, 0), carry=zeros(held, 0)
        ),
    )
    has_intercept = () in parse_terms(old["encoding"].fields["model"].fields["random"], "random")
    layout = record("layout", terms=len(twins), has_intercept=has_intercept)
    # `level` was b at the cohort's average random design.
    average = record(
        "average_designs", fixed=old["average_random"] @ twins, random=old["average_random"], own_random=()
    )
    outcome = record(
        "outcome",
        recentring=old["recentring"] and record("recentring", **old["recentring"].fields, changed=old["recentred"]),
        **{name: old[f"outcome_{name}"] for name in ("basis", "blur", "is_latent")},
    )
    effects = record("effects", layout=layout, basis=old["effect_basis"])
    return record("parameters", marker=marker, effects=effects, average=average, outcome=outcome)
