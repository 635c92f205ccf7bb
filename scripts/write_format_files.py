"""Write the current format's files into tests/formats. Run it once for each new version, and never for an old one."""

import warnings
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd

import jvtorch as jv
from jvtorch.inference import sampler
from jvtorch.integrals.points import weighed
from jvtorch.storage.checkpoint import FORMAT_VERSION

FOLDER = Path(__file__).resolve().parent.parent / "tests/formats" / str(FORMAT_VERSION)
MODEL = jv.JointModel(
    "id",
    "y ~ bs(t, df=3) + sex",
    outcome="w ~ level + rcs(variance) + scale(age) + sex",
    time="t",
    until=9,
    reference={"sex": "male"},
    priors={"outcome[level]": "normal(0, 1)"},
)
CASES = ("probit", "ordinal", "nominal", "gaussian", "negative_binomial", "survival", "ar1", "unstructured", "variance")
FINE_POINTS = 32_768

WIDER: dict[str, dict[str, Any]] = {
    "options": {
        "marker": "bili ~ year",
        "outcome": "died ~ level + log_variance",
        "distribution": "student_t",
        "limits": (0.5, None),
        "transform": "spline",
        "between_variance": "age",
        "variance": "year",
        "random_variance": "year",
    },
    "several": {
        "marker": {"stage": "stage ~ year", "albumin": "albumin ~ 1", "bili": "log(bili) ~ year"},
        "outcome": {
            "death": "Surv(years, status == 2) ~ value(bili) + albumin.log_variance + age",
            "transplant": "Surv(years, status == 1) ~ stage.b0",
        },
        "distribution": {"stage": "ordinal", "bili": "contaminated"},
        "residual": {"albumin": "ar1"},
        "random_inertia": {"albumin": True},
        "random_variance": {"stage": False, "bili": False},
    },
}


def main() -> None:
    """A saved fit with its checkpoints by each method, and a fit of each family and structure."""
    warnings.simplefilter("ignore")
    FOLDER.mkdir()
    visits = jv.examples.paper_simulation(40, seed=5)
    visits = visits.assign(sex=(visits["id"] % 2).map({0: "female", 1: "male"}), age=60 + visits["id"] * 7 % 23)
    visits.to_csv(FOLDER / "visits.csv", index=False)
    options = {"seed": 1, "progress": False}
    fit = MODEL.fit(visits, checkpoint=FOLDER / "hmc.jvt", chains=2, draws=10, **options)
    fit.save(FOLDER / "fit.jvt")
    fit.summary().to_csv(FOLDER / "expected_summary.csv", columns=["mean"])
    fit.predict(visits).to_csv(FOLDER / "expected_risks.csv", columns=["risk"])
    for method in ("svi", "ml"):
        fit = MODEL.fit(visits, checkpoint=FOLDER / f"{method}.jvt", method=method, draws=100, **options)
    (FOLDER / "expected_likelihood.txt").write_text(f"{fit.log_likelihood}\n")
    patient = jv.examples.cohort("poisson", 10).head(3)[["id", "t", "y", "z", "years"]]
    patient.to_csv(FOLDER / "patient.csv", index=False)
    with (FOLDER / "expected_predictions.csv").open("w") as table:
        print("case,prediction", file=table)
        for case in CASES:
            fit = jv.examples.CASES[case].model.fit(jv.examples.cohort(case), method="ml", draws=8, **options)
            fit.save(FOLDER / f"{case}.jvt")
            print(case, fit.predict(patient).iloc[0, 0], sep=",", file=table)
    _write_wider(options)
    for lock in FOLDER.glob(".*.lock"):
        lock.unlink()


def fine_predictions(fit: jv.Fit, visits: pd.DataFrame) -> pd.DataFrame:
    """For the first three subjects, by so many points that it does not matter where they lie."""
    with patch.multiple(weighed, COUNTS=(FINE_POINTS,), LEAST_ANCHORED=FINE_POINTS):
        return fit.predict(visits.query("id < 3")).select_dtypes("number")


def _write_wider(options: dict[str, Any]) -> None:
    """Fits by points, each with the checkpoint of its run and its `fine_predictions`."""
    (folder := FOLDER / "wider").mkdir()
    sampler.WINDOWS, sampler.MAX_STEPS, sampler.RETRIES = (8,), 2, 0  # any draws will do
    visits = jv.examples.pbc_like(60)
    visits = visits.assign(stage=pd.qcut(visits["bili"], 4, labels=False), died=1 * (visits["status"] == 2))
    visits.to_csv(folder / "visits.csv", index=False)
    visits, options = pd.read_csv(folder / "visits.csv"), options | {"chains": 2, "draws": 4, "compile": False}
    for name, arguments in WIDER.items():
        model = jv.JointModel("id", time="year", **arguments)
        fit = model.fit(visits, checkpoint=folder / f"{name}.checkpoint.jvt", **options)
        fit.save(folder / f"{name}.jvt")
        fine_predictions(fit, visits).to_csv(folder / f"{name}.csv")
    for lock in folder.glob(".*.lock"):
        lock.unlink()


if __name__ == "__main__":
    main()
