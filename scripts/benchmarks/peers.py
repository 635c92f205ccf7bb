"""Worst-parameter bulk ESS per CPU second, warm-up included, for jvtorch and its peers.

Each sampler runs in a fresh process on one core. As for the peers, jvtorch's clock starts after its imports.
"""

import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pandas as pd
from family_references import peer_command

from benchmarks.common import QUIET, ROOT, case_file, peers_model, run_json, show, write_config

TARGETS = {"paper_simulation": 100, "hrs_like": 100, "survival": 20, "paper_20000": None}  # times the fastest peer
FIRST_USE_TARGET = 0.2  # of the fastest peer's time to the same ESS
# The peers' chains, warm-up and draws per chain. jvtorch keeps as many draws in all.
RUNS = {
    "paper_simulation": (4, 1000, 2000),
    "hrs_like": (4, 1000, 1000),
    "survival": (4, 1000, 1000),
    "paper_20000": (2, 150, 250),
}
PEERS = ("numpyro", "nutpie", "stan", "jags")


def measure_jvtorch(case: str, path: str, draws: int) -> None:
    """Print one fit's figures as JSON."""
    import arviz_stats.base  # noqa: F401

    from jvtorch.runtime.compiled import Kernel

    compile_kernel, compiling = Kernel.load, []

    def timed(*arguments: object) -> object:
        began = time.perf_counter()
        kernel = compile_kernel(*arguments)
        compiling.append(time.perf_counter() - began)
        return kernel

    Kernel.load = timed
    model, visits = peers_model(case), pd.read_csv(path)
    warnings.simplefilter("ignore")
    began = time.process_time()
    fit = model.fit(visits, device="cpu", draws=draws or None, **QUIET)
    table = fit.summary()
    figures = {"bulk_ess": table["ess_bulk"].min(), "tail_ess": table["ess_tail"].min(), "r_hat": table["r_hat"].max()}
    figures |= {"cpu_s": time.process_time() - began, "compile_s": sum(compiling)}
    print(json.dumps(figures | {"chains": len(fit.result.draws)}))


def _first_use(case: str, path: Path, scratch: Path) -> dict[str, float]:
    """The whole command with empty caches, by the wall clock."""
    caches = {name: str(scratch / name) for name in ("JVTORCH_CACHE", "TORCHINDUCTOR_CACHE_DIR")}
    command, began = write_config(scratch / f"{case}.toml", peers_model(case), path), time.perf_counter()
    subprocess.run([*command, "--device", "cpu"], check=True, capture_output=True, env=os.environ | caches)
    seconds, table = time.perf_counter() - began, pd.read_csv(scratch / case / "summary.csv")
    return {
        "bulk_ess": table["ess_bulk"].min(),
        "tail_ess": table["ess_tail"].min(),
        "r_hat": table["r_hat"].max(),
        "cpu_s": seconds,
    }


def compare(case: str, peers: list[str], peer_python: Path, scratch: Path) -> None:
    """Print a row per sampler."""
    path, (chains, warmup, draws) = case_file(case, scratch), RUNS[case]
    caches = {
        "JVTORCH_CACHE": str(scratch / f"{case}-kernels"),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / f"{case}-inductor"),
    }
    own = (sys.executable, "-m", "benchmarks", "--measure", case, path)
    rows = {"jvtorch, first command": _first_use(case, path, scratch)} if case == "paper_simulation" else {}
    rows["jvtorch, cold compile"] = run_json("jvtorch with empty caches", *own, 8, **caches)
    rows["jvtorch, until converged"] = run_json("jvtorch until converged", *own, 0, **caches)
    own_draws = chains * draws // rows["jvtorch, until converged"]["chains"]
    rows["jvtorch"] = run_json("jvtorch", *own, own_draws, **caches)
    for peer in peers:
        if case != "survival":
            rows[peer] = run_json(peer, peer_python, ROOT / f"scripts/peers/run_{peer}.py", path, chains, warmup, draws)
        elif peer == "numpyro":
            rows[peer] = run_json(peer, *peer_command(peer_python, case, path, draws))
    table = pd.DataFrame({name: row for name, row in rows.items() if row}).T
    for place, kind in enumerate(("bulk", "tail")):
        rate = table[f"{kind}_ess"] / table["cpu_s"]
        table.insert(2 * place, f"{kind}_per_s", rate)
        table.insert(2 * place + 1, f"{kind}_times_peer", rate / rate[rate.index.isin(peers)].max())
    show(f"{case}" + f"; the target is {TARGETS[case]} times the fastest peer" * bool(TARGETS[case]), table)
    if case == "paper_simulation":
        share = 1 / table.loc["jvtorch, first command", "bulk_times_peer"]
        print(f"The first command takes {share:.2f} of the peer's time to its ESS; the target is {FIRST_USE_TARGET}.")
