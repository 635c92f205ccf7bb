"""What the benchmarks share: models, cohorts, fresh processes and meters."""

import ctypes
import json
import os
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jvtorch as jv
from jvtorch.fitting import compiling

ROOT = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("JVTORCH_SHARED", ROOT.parent / "shared"))
PAPER_PRIORS = {
    "mean": "normal(0, 31.6228)",
    "covariance": "inverse_wishart(3, 0.1)",
    "log_variance": "normal(0, 10)",
    "random_sd[log_variance]": "gamma_precision(0.01, 0.01)",
    "outcome": "normal(0, 10)",
}
HRS_PRIORS = {
    "outcome": "normal(0, 1.5)",
    "outcome[Intercept]": "normal(0, 10)",
    "outcome[b1]": "normal(0, 3)",
    "outcome[b2]": "normal(0, 10)",
}
QUIET = {"seed": 1, "progress": False}
# Timings are with the kernel cached, so a first fit must leave it there, and no builder may run beside them.
compiling.PAYS_FROM = compiling.PAYS_BY_POINTS = compiling.COMPILE_FROM


def peers_model(case: str) -> jv.JointModel:
    """The model that the peers have for a case, priors included."""
    if case == "hrs_like":
        return jv.examples.HRS_MODEL.replace(priors=PAPER_PRIORS | HRS_PRIORS, reference={})
    if case == "paper_simulation":
        return jv.examples.PAPER_MODEL.replace(priors=PAPER_PRIORS)
    return jv.JointModel(**_config(case)["model"])


def _config(case: str) -> dict[str, Any]:
    return tomllib.loads((SHARED / "cases" / f"{case}.toml").read_text())


def case_file(case: str, scratch: Path) -> Path:
    """The reference cohort where there is one, or else a simulated one."""
    if SHARED.is_dir():
        return SHARED / "cases" / _config(case)["data"]["path"]
    getattr(jv.examples, case)().to_csv(path := scratch / f"{case}.csv", index=False)
    return path


def paper_cohort(counts: np.ndarray, seed: int) -> pd.DataFrame:
    """The paper's model, with so many visits for each subject over its four years."""
    ids = np.repeat(np.arange(len(counts)), counts)
    design = pd.DataFrame({"id": ids, "t": np.random.default_rng(seed).uniform(0, 4, len(ids)).round(2)})
    return jv.examples.PAPER_MODEL.simulate(design, jv.examples.PAPER_VALUES, seed=seed).round({"y": 3})


def peak_megabytes(reset: bool = False) -> float:
    """Linux's high-water mark of this process's resident memory; NaN elsewhere."""
    if not Path("/proc/self/clear_refs").exists():
        return float("nan")
    if reset:
        ctypes.CDLL(None).malloc_trim(0)  # or a call could reuse freed memory unseen
        Path("/proc/self/clear_refs").write_text("5")
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


class Meter:
    """Records each call's seconds, and its peak memory above what the process held before it."""

    def __init__(self) -> None:
        self.rows: dict[str, dict[str, float]] = {}

    def __call__(self, name: str, call: Callable[[], Any]) -> Any:
        """Returns what the call does."""
        before, began = peak_megabytes(reset=True), time.perf_counter()
        result = call()
        self.rows[name] = {"s": time.perf_counter() - began, "MB": peak_megabytes() - before}
        print(f"  {name}: {self.rows[name]['s']:.2f} s, {self.rows[name]['MB']:.0f} MB", file=sys.stderr, flush=True)
        return result

    def table(self) -> pd.DataFrame:
        """A row per call."""
        return pd.DataFrame(self.rows).T


def run_json(name: str, *command: object, **environment: str) -> Any:
    """The last line that a fresh process prints, as JSON; None if it fails."""
    print(f"running {name}", file=sys.stderr, flush=True)
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        print(f"  skipped: {done.stderr.strip().splitlines()[-1:]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def write_config(path: Path, model: jv.JointModel, data: Path) -> list[str]:
    """Write a model's config. Returns the command that fits it into a folder beside it."""

    def toml(value: object) -> str:
        is_table = isinstance(value, dict)
        return (
            "{" + ", ".join(f'"{key}" = {toml(each)}' for key, each in value.items()) + "}"
            if is_table
            else json.dumps(value)
        )

    lines = [f"{name} = {toml(value)}" for name, value in model.specification.arguments().items() if value is not None]
    path.write_text("\n".join(["[data]", f"path = {toml(str(data))}", "[model]", *lines]))
    return [
        sys.executable,
        "-m",
        "jvtorch",
        "fit",
        str(path),
        "--out",
        str(path.with_suffix("")),
        "--seed",
        "1",
        "--quiet",
    ]


def show(title: str, table: pd.DataFrame) -> None:
    """Print a table."""
    print(f"\n{title}\n{table.to_string(float_format=lambda value: f'{value:,.4g}', na_rep='')}", flush=True)
