"""Bring the records of a format-1 file up to date. They keep their numbers."""

from typing import Any

import torch

from jvtorch.effects.traits import Shifts, Traits
from jvtorch.formulas.terms import variables
from jvtorch.joint.spread import population_spread


def upgrade(kind: str, fields: dict[str, Any]) -> None:
    """Change a record's decoded fields in place."""
    match kind:
        case "Specification":
            fields["effect_covariates"] = "0"
            if fields["outcome"] is None:
                fields |= {"family": "binary", "levels": None, "baseline": "spline"}
            elif fields["family"] == "survival" and fields["time"] is None:
                fields["time"] = False
        case "Encoding":
            designs, varying = (fields[name] for name in ("fixed", "random", "variance")), fields["varying"]
            factors = {name for design in designs for name in design.levels}
            names = (name for name in variables(fields["model"].random_terms) + varying if name in varying)
            fields["time"] = fields["model"].time or next((name for name in names if name not in factors), None)
        case "Parametrisation":
            fields["shifts"] = Shifts.none(
                len(fields["effect_basis"]), len(fields["mean_basis"]) + len(fields["variance_basis"])
            )
            fields["level_fixed"] = fields["level_random"] = torch.empty(0)
        case "Blueprint":  # `level` was b at the cohort's average random design
            maps, average = fields["maps"], fields.pop("average_random")
            fields["maps"] = maps._replace(level_fixed=average @ maps.twins, level_random=average)
        case "Result":
            maps = fields["blueprint"].maps
            fields["spread"] = population_spread(maps, maps.restore(fields["draws"].flatten(0, 1)), Traits())
