"""Worst-parameter bulk ESS per CPU second, warm-up included, for jvtorch and its peers.

Each sampler runs in a fresh process on one core. As for the peers, jvtorch's clock starts after its imports.
"""

import json
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from benchmarks.common import QUIET, ROOT, SHARED, case_file, peers_model, run_json, show


class Case(NamedTuple):
    """A target, and the peers' run: long, so that it pays off their warm-up. jvtorch keeps as many draws in all."""

    times_peer: int
    chains: int
    warmup: int
    draws: int


CASES = {
    "paper_simulation": Case(150, 2, 500, 3000),
    "hrs_like": Case(300, 2, 400, 1200),
    "heavy_tails": Case(30, 2, 400, 2400),
    "paquid_ceiling": Case(30, 2, 400, 2400),
    "pbc_competing": Case(30, 2, 400, 2400),
    "pbc_three_markers": Case(15, 2, 400, 1200),
}
OWN_RUNNERS = ("paper_simulation", "hrs_like")  # the rest take the NumPyro runner that made their references
PEERS, FORMS = ("numpyro", "nutpie", "stan", "jags"), ("centred", "noncentred")


def measure_jvtorch(case: str, path: str, draws: int) -> None:
    """Print one fit's figures as JSON."""
    import arviz_stats.base  # noqa: F401

    model, visits = peers_model(case), pd.read_csv(path)
    warnings.simplefilter("ignore")
    began = time.process_time()
    fit = model.fit(visits, device="cpu", draws=draws or None, compile=True, **QUIET)
    table = fit.summary()
    figures = {"bulk_ess": table["ess_bulk"].min(), "tail_ess": table["ess_tail"].min(), "r_hat": table["r_hat"].max()}
    print(json.dumps(figures | {"cpu_s": time.process_time() - began, "chains": len(fit.result.draws)}))


def _reference_nuts(case: str, form: str, peer_python: Path, scratch: Path) -> dict[str, float]:
    print(f"running numpyro, {form}", file=sys.stderr, flush=True)
    files = SHARED / "peers/run_nuts.py", SHARED / "cases" / f"{case}.toml", scratch / "peer.csv"
    command = map(str, (peer_python, *files, form, *CASES[case][1:]))
    printed = subprocess.run(list(command), capture_output=True, text=True, check=True).stdout
    ((seconds, r_hat),) = re.findall(r"(\d+) CPU s.*R-hat ([\d.]+)", printed)
    return {"bulk_ess": pd.read_csv(files[2])["ess_bulk"].min(), "r_hat": float(r_hat), "cpu_s": float(seconds)}


def compare(case: str, peers: list[str], forms: list[str], peer_python: Path, scratch: Path) -> None:
    """Print a row per sampler."""
    path, (target, *run) = case_file(case, scratch), CASES[case]
    own = (sys.executable, "-m", "benchmarks", "--measure", case, path)
    chains = run_json("jvtorch, to fill the cache", *own, 8)["chains"]
    rows = {"jvtorch, until converged": run_json("jvtorch until converged", *own, 0)}
    rows["jvtorch"] = run_json("jvtorch", *own, run[0] * run[2] // chains)
    for peer in peers if case in OWN_RUNNERS else {"numpyro"} & {*peers}:
        for form in forms if peer in ("numpyro", "nutpie") else [""]:
            name, command = f"{peer} {form}", (peer_python, ROOT / f"scripts/peers/run_{peer}.py", path, *run, form)
            rows[name] = (
                run_json(name, *command) if case in OWN_RUNNERS else _reference_nuts(case, form, peer_python, scratch)
            )
    table = pd.DataFrame({name: row for name, row in rows.items() if row}).T
    table.insert(0, "bulk_per_s", rate := table["bulk_ess"] / table["cpu_s"])
    table.insert(1, "times_peer", rate / rate[~rate.index.str.startswith("jvtorch")].max())
    show(f"{case}; the target is {target} times the fastest peer", table)
