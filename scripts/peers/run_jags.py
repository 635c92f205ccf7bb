"""JAGS, through its own command, on the paper's model."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from common import arguments, report


def _dump(values: dict[str, object]) -> str:
    """Arrays in R's dump format."""
    lines = []
    for name, value in values.items():
        array = np.atleast_1d(np.asarray(value, float))
        numbers = f"c({', '.join(map(str, array.ravel('F')))})"
        lines.append(f'"{name}" <- ' + (f"structure({numbers}, .Dim = c{array.shape})" if array.ndim > 1 else numbers))
    return "\n".join(lines) + "\n"


data, chains, warmup, draws = arguments()
seen, (size, _, q) = data.pop("mask") > 0, data["design"].shape
data |= {"marker": data["marker"][seen], "design": data["design"][seen], "subject": seen.nonzero()[0] + 1}
data["covariates"] = data["covariates"] if data["spline"] else np.zeros((size, 1))
data |= {"N": size, "M": seen.sum(), "Q": q, "P": data["covariates"].shape[1], "identity": np.eye(q)}
data["centre"] = np.linalg.lstsq(data["design"], data["marker"])[0]
script = [
    f'model in "{Path(__file__).resolve().with_name("joint.jags")}"',
    "data in data.R",
    f"compile, nchains({chains})",
]
script += [*(f"parameters in start.R, chain({chain + 1})" for chain in range(chains)), "initialize", f"update {warmup}"]
script += [f"monitor {name}" for name in ("beta", "Omega", "mu", "precision", "at_mean", "on_own", "on_rest")]
with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    (folder / "data.R").write_text(_dump(data))
    (folder / "start.R").write_text(_dump({"beta": data["centre"], "precision": 2, "mu": 0}))
    (folder / "script").write_text("\n".join([*script, f"update {draws}", "coda *", "exit", ""]))
    subprocess.run(["jags", "script"], cwd=folder, check=True, capture_output=True)
    kept = [np.loadtxt(folder / f"CODAchain{chain + 1}.txt")[:, 1].reshape(-1, draws).T for chain in range(chains)]
report(np.stack(kept), os.times().children_user + os.times().children_system)
