"""Worst-parameter bulk ESS per CPU second, warm-up included, for jvtorch and its peers.

Each sampler runs in a fresh process, one at a time, on one core. Run nothing else meanwhile. The peers are optional:
    python -m venv .venv-peers && .venv-peers/bin/pip install numpyro nutpie cmdstanpy pandas arviz-stats
Stan also needs CmdStan (set CMDSTAN), and JAGS its `jags` command.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import jvtorch as jv

ROOT = Path(__file__).resolve().parent.parent
TARGET = 30  # times the fastest peer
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
# The draws that every sampler keeps, over all its chains. The peers run 4 chains with 1,000 of warm-up each.
TOTAL_DRAWS = {"paper_simulation": 8000, "hrs_like": 4000}
CALL_SIZES = {"paper_simulation": (200, 1000, 20_000), "hrs_like": (2352,)}
PEERS = ("numpyro", "nutpie", "stan", "jags")


def measure_jvtorch(case: str, path: str, total_draws: int) -> None:
    """Print one fit's figures as JSON. As for the peers, the clock starts after the imports."""
    import arviz_stats.base  # noqa: F401

    from jvtorch.density import posterior

    compile_kernel, compiling = posterior.compiled_kernel, []

    def timed(*arguments: object) -> object:
        began = time.perf_counter()
        kernel = compile_kernel(*arguments)
        compiling.append(time.perf_counter() - began)
        return kernel

    posterior.compiled_kernel = timed
    model = jv.examples.PAPER_MODEL.replace(priors=PAPER_PRIORS)
    if case == "hrs_like":
        model = jv.examples.HRS_MODEL.replace(priors=PAPER_PRIORS | HRS_PRIORS, reference={})
    visits = pd.read_csv(path)
    warnings.simplefilter("ignore")
    began = time.process_time()
    table = model.fit(visits, device="cpu", seed=1, draws=total_draws // 8 or None, progress=False).summary()
    figures = {"bulk_ess": table["ess_bulk"].min(), "tail_ess": table["ess_tail"].min(), "r_hat": table["r_hat"].max()}
    print(json.dumps(figures | {"cpu_s": time.process_time() - began, "cached_compile_s": sum(compiling)}))


def _peak_megabytes(reset: bool = False) -> float:
    """Linux's high-water mark of this process's resident memory; NaN elsewhere."""
    if not Path("/proc/self/clear_refs").exists():
        return float("nan")
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def time_calls(case: str, subjects: int, scratch: Path) -> pd.DataFrame:
    """The seconds and the extra peak memory of each call, on a fresh cohort and a fit with nothing cached."""
    model = jv.examples.HRS_MODEL if case == "hrs_like" else jv.examples.PAPER_MODEL
    visits, rows = getattr(jv.examples, case)(subjects, seed=subjects), {}
    visits.to_csv(scratch / "visits.csv", index=False)

    def measure(name: str, call: Callable[[], Any]) -> Any:
        before, began = _peak_megabytes(reset=True), time.perf_counter()
        result = call()
        rows[name] = {"s": time.perf_counter() - began, "MB": _peak_megabytes() - before}
        return result

    measure("read", lambda: jv.read(scratch / "visits.csv"))
    fit = measure("fit by HMC", lambda: model.fit(visits, seed=1, device="cpu", progress=False))
    measure("fit by SVI", lambda: model.fit(visits, seed=1, device="cpu", progress=False, method="svi"))
    calls: dict[str, Callable[[jv.Fit], Any]] = {
        "describe": lambda _: model.describe(visits),
        "two_stage": lambda _: model.two_stage(visits),
        "check_priors": lambda _: model.check_priors(visits),
        "subject_effects": jv.Fit.subject_effects,
        "effects": jv.Fit.effects,
        "predict": lambda each: each.predict(visits),
        "check": jv.Fit.check,
        "loo": jv.Fit.loo,
        "simulate": lambda each: each.simulate(visits),
        "report": lambda each: each.report(scratch / "report.html"),
        "save and load": lambda each: each.save(scratch / "fit.jvt") or jv.load(scratch / "fit.jvt"),
    }
    for name, call in calls.items():
        measure(name, partial(call, jv.Fit(fit.result, fit.cohort)))
    return pd.DataFrame(rows).T


def _run(name: str, *command: object, **environment: str) -> dict[str, float] | None:
    print(f"running {name}", file=sys.stderr, flush=True)
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        print(f"  skipped: {done.stderr.strip().splitlines()[-1]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def compare(case: str, path: Path, peers: list[str], peer_python: Path, scratch: Path) -> pd.DataFrame:
    """A row per sampler."""
    caches = {"JVTORCH_CACHE": str(scratch / case), "TORCHINDUCTOR_CACHE_DIR": str(scratch / f"{case}-inductor")}
    own = (sys.executable, __file__, "--measure", case, path)
    cold = _run("jvtorch with empty caches", *own, 64, **caches)
    rows = {
        "jvtorch": _run("jvtorch", *own, TOTAL_DRAWS[case], **caches),
        "jvtorch, until converged": _run("jvtorch until converged", *own, 0, **caches),
    }
    if not (cold and rows["jvtorch"]):
        sys.exit("jvtorch failed.")
    rows["jvtorch"]["cold_compile_s"] = cold["cached_compile_s"]
    for peer in peers:
        rows[peer] = _run(
            peer, peer_python, ROOT / f"scripts/peers/run_{peer}.py", path, 4, 1000, TOTAL_DRAWS[case] // 4
        )
    table = pd.DataFrame({name: row for name, row in rows.items() if row}).T
    table.insert(0, "bulk_ess_per_cpu_s", table["bulk_ess"] / table["cpu_s"])
    table.insert(1, "times_fastest_peer", table.iloc[:, 0] / table.iloc[2:, 0].max())
    return table


def main() -> None:
    """Run the comparison and print its tables."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=TOTAL_DRAWS, default=list(TOTAL_DRAWS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    default_python = ROOT / ".venv-peers/bin/python"
    parser.add_argument(
        "--peer-python", type=Path, default=default_python if default_python.exists() else sys.executable
    )
    parser.add_argument("--calls", action="store_true", help="time each call at several sizes instead")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure_jvtorch(*arguments.measure[:2], int(arguments.measure[2]))
    if hasattr(os, "sched_setaffinity"):  # on two cores JAX spends CPU seconds on passing work between threads
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    shared = Path(os.environ.get("JVTORCH_SHARED", ROOT.parent / "shared"))
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.calls:
            warnings.simplefilter("ignore")
            sizes = [(case, size) for case in arguments.cases for size in CALL_SIZES[case]]
            time_calls("paper_simulation", 750, Path(scratch))  # so that imports and compiling are not timed
            tables = {size: time_calls(*size, Path(scratch)) for size in sizes}
            return print(pd.concat(tables, axis=1).round(2).to_string())
        for case in arguments.cases:
            path, source = shared / "cases" / f"{case}.csv", "the reference cohort"
            if not path.exists():
                path, source = Path(scratch) / f"{case}.csv", "freshly simulated"
                getattr(jv.examples, case)().to_csv(path, index=False)
            table = compare(case, path, arguments.peers, arguments.peer_python, Path(scratch))
            print(f"\n{case} ({source}); the target is {TARGET} times the fastest peer")
            print(table.to_string(float_format=lambda value: f"{value:,.4g}", na_rep=""), flush=True)


if __name__ == "__main__":
    main()
