"""Run one benchmark, with nothing else running.

The peers are optional:
    python -m venv .venv-peers && .venv-peers/bin/pip install numpyro nutpie cmdstanpy pandas arviz-stats formulaic
Stan also needs CmdStan (set CMDSTAN), and JAGS its `jags` command.
"""

import argparse
import os
import sys
import tempfile
import warnings
from pathlib import Path

from benchmarks import calls, gpu, peers, variational, waiting
from benchmarks.common import ROOT
from jvtorch.examples import CASES

PARTS = ("peers", "calls", "shapes", "families", "svi", "biobank", "uneven", "cores", "gpu")
PARTS += ("first", "robustness", "two_markers", "heavy")


def main() -> None:
    """Parse, and print the tables."""
    parser = argparse.ArgumentParser(
        "scripts/benchmark", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=PARTS, default="peers")
    parser.add_argument("--cases", nargs="+", choices=peers.CASES, default=list(peers.CASES))
    parser.add_argument("--forms", nargs="+", choices=peers.FORMS, default=list(peers.FORMS))
    parser.add_argument("--families", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", nargs="*", choices=peers.PEERS, default=list(peers.PEERS))
    python = ROOT / ".venv-peers/bin/python"
    parser.add_argument("--peer-python", type=Path, default=python if python.exists() else sys.executable)
    parser.add_argument("--subjects", nargs="+", type=int)
    parser.add_argument("--methods", nargs="+", choices=("ml", "svi", "hmc"))
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return peers.measure_jvtorch(*options.measure[:2], int(options.measure[2]))
    warnings.simplefilter("ignore")
    sizes, million = options.subjects or [200, 2000, 20_000, 200_000], (options.subjects or [1_000_000])[0]
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if options.part == "peers" and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # JAX spends CPU seconds passing work among cores
        {
            "peers": lambda: [
                peers.compare(case, options.peers, options.forms, options.peer_python, scratch)
                for case in options.cases
            ],
            "calls": lambda: calls.by_size(sizes, scratch),
            "shapes": lambda: calls.by_shape(scratch),
            "families": lambda: calls.by_family(options.families, sizes, options.methods or ["ml", "svi", "hmc"]),
            "svi": lambda: variational.compare(options.subjects or [20_000], scratch),
            "biobank": lambda: calls.biobank(million, (options.methods or ["svi"])[0]),
            "uneven": calls.uneven,
            "cores": lambda: calls.cores((options.subjects or [100_000])[0]),
            "gpu": lambda: gpu.run(million, options.peer_python, scratch),
            "first": lambda: waiting.first_fit(scratch),
            "robustness": lambda: waiting.robustness(scratch),
            "two_markers": lambda: waiting.two_markers((options.subjects or [3300])[0]),
            "heavy": lambda: waiting.heavy(options.subjects or [10_000, 100_000], (options.methods or ["svi"])[0]),
        }[options.part]()


main()
