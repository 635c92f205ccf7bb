"""Kill `jvtorch fit` at random moments, resume it each time, and compare its draws with an undisturbed run's."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jvtorch as jv
from jvtorch.storage import checkpoint

CONFIG = """
[data]
path = "visits.csv"
[model]
subject = "id"
marker = "y ~ t"
random = "t"
outcome = "w ~ b0 + b1 + variance"
correlate = "coefficients"
[fit]
seed = 1
draws = 1000
compile = true
checkpoint_every = 0  # so that many kills land inside a write
"""


def main() -> int:
    """Exit with 1 if the draws differ."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    kills, moments = parser.parse_args().kills, random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        visits = jv.examples.paper_simulation()
        visits.to_csv(folder / "visits.csv", index=False)
        (folder / "config.toml").write_text(CONFIG)
        expected = jv.examples.PAPER_MODEL.fit(visits, seed=1, draws=1000, compile=True, progress=False).draws
        command = [sys.executable, "-m", "jvtorch", "fit", "config.toml", "--out", ".", "--quiet"]
        path, reached = folder / "checkpoint.jvt", set()
        for kill in range(kills):
            began = time.time()
            with subprocess.Popen(command, cwd=folder) as process:
                while process.poll() is None and not (path.exists() and path.stat().st_mtime > began):
                    time.sleep(0.01)
                time.sleep(moments.uniform(0, 0.5))
                if process.poll() is not None:
                    sys.exit("The run ended before it was killed.")
                process.kill()
            state, torn = checkpoint.read(path).state, any(folder.glob(".*.partial"))
            where = f"warm-up {state.warmup_iterations}" if state.warming_up else f"draw {len(state.records)}"
            reached.add(where)
            print(f"kill {kill + 1}: at {where}{', inside a write' * torn}", flush=True)
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        same = jv.load(folder / "fit.jvt").draws.equals(expected)
    print(f"Killed at {len(reached)} different steps. The draws are the same." if same else "THE DRAWS DIFFER.")
    return int(not same)


if __name__ == "__main__":
    sys.exit(main())
