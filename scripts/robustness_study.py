"""How often `fit.robustness()` says that an effect holds, in cohorts where it is real and where it is invented."""

import argparse
import runpy
from collections import Counter
from typing import Any

from flawed_cohorts import MODEL, SHARED

STUDIES: dict[str, tuple[dict[str, float], dict[str, Any]]] = {  # the cohort's arguments, and the model's changes
    "clean": ({"effect": 1.0}, {}),
    "skewed": ({}, {}),
    "curved_trend": ({}, {}),
    "current_value": ({}, {"outcome": "Surv(end, w) ~ b0 + log_variance"}),
}


def main() -> None:
    """Print each study's counts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    parser.add_argument("--cohorts", type=int, default=20)
    options, worlds = parser.parse_args(), runpy.run_path(str(SHARED / "cases/worlds.py"))
    for name in options.studies:
        (arguments, changes), counts = STUDIES[name], Counter[str]()
        for seed in range(options.cohorts):
            fit = MODEL.replace(**changes).fit(
                worlds[name](seed=seed, **arguments), method="svi", seed=seed, progress=False
            )
            found = fit.robustness(progress=False)
            counts["holds"] += found.holds
            counts.update(
                f"{rival}: {verdict}" for rival, verdict in found.table["verdict"].items() if verdict != "holds"
            )
        print(name, *counts.items(), sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
