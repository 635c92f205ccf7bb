"""Write tests/references: for each family and structure, a small cohort and its posterior by NumPyro's NUTS.

NumPyro is optional: see `scripts/benchmark --help` for its environment.
"""

import argparse
import json
import math
import subprocess
from pathlib import Path

import pandas as pd

import jvtorch as jv
from jvtorch.data.reading import read_cohort
from jvtorch.fitting.preparing import prepare
from jvtorch.parameters.priors import group_of

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "tests/references"
SUBJECTS = 150
PRIORS = {
    "mean": "normal(0, 10)",
    "log_variance": "normal(0, 2)",
    "random_sd": "half_normal(1)",
    "random_corr": "lkj(2)",
    "residual_corr": "normal(0.5, 0.5)",
    "outcome": "normal(0, 2)",
    "cutpoint": "normal(0, 5)",
    "outcome_sd": "half_normal(2)",
    "outcome_dispersion": "half_normal(1)",
    "baseline": "normal(1, 1)",
    "baseline[Intercept]": "normal(0, 5)",
}


def reference_model(case: str) -> jv.JointModel:
    """The case's model under the priors that scripts/peers/run_families.py has."""
    model, values = jv.examples.CASES[case]
    priors = {name: prior for name, prior in PRIORS.items() if group_of(name) in map(group_of, values)}
    return model.replace(priors=priors | ({"residual_corr": "lkj(2)"} if case == "unstructured" else {}))


def peer_command(python: Path, case: str, path: Path, draws: int) -> list[str]:
    """What runs NumPyro on a cohort's file."""
    family = prepare(*read_cohort(reference_model(case).specification, jv.read(path), None))[0].joint.outcome.family
    knots = json.dumps(getattr(family, "knots", []))
    return list(map(str, [python, ROOT / "scripts/peers/run_families.py", path, case, 4, 1000, draws, knots]))


def main() -> None:
    """Simulate, sample and store each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(jv.examples.CASES))
    parser.add_argument("--peer-python", type=Path, default=ROOT / ".venv-peers/bin/python")
    arguments = parser.parse_args()
    FOLDER.mkdir(exist_ok=True)
    for case in arguments.cases:
        model, path = reference_model(case).specification, FOLDER / f"{case}.csv"
        visits = jv.examples.cohort(case, SUBJECTS, seed=1).round({"y": 3, "w": 3})
        visits["end"] = visits["end"].map(lambda time: math.ceil(1000 * time) / 1000)
        names = list(dict.fromkeys(["z", *model.subject_variables]))
        visits[["id", "t", "y", *names]].to_csv(path, index=False, float_format="%g")
        command = peer_command(arguments.peer_python, case, path, 2500)
        summary, worst = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-2:]
        table = pd.DataFrame(json.loads(summary), ["mean", "sd", "mcse_mean"]).T.rename_axis("parameter")
        table.to_csv(FOLDER / f"{case}.expected.csv", float_format="%.5g")
        print(case, worst.decode(), flush=True)


if __name__ == "__main__":
    main()
