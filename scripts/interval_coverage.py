"""How often the 95% intervals of each family and structure cover the truth, over simulated cohorts.

The same command resumes. It exits with 1 if any parameter is covered under 85% of the time, or any case's pooled
coverage lies outside 92 to 98%. An estimate without an interval counts as a miss.
"""

import argparse
import sys
from pathlib import Path

import jvtorch as jv


def main() -> int:
    """Run a study of each case, and print a line for it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(jv.examples.CASES))
    parser.add_argument("--subjects", type=int, default=800)
    parser.add_argument("--replicates", type=int, default=100)
    parser.add_argument("--method", default="ml")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path("out/coverage"))
    options = vars(parser.parse_args())
    cases, out, passed = options.pop("cases"), options.pop("out"), True
    for case in cases:
        seed, pool = list(jv.examples.CASES).index(case), jv.examples.design(5000)
        table = jv.study(
            *jv.examples.CASES[case], pool, out / case, seed=seed, two_stage=False, progress=False, **options
        )
        covered = 100 * table["coverage"] * table["replicates"] / options["replicates"]
        passed &= covered.min() >= 85 and 92 <= covered.mean() <= 98
        worst = f"least {covered.min():.0f}% ({covered.idxmin()[-1]})"
        print(
            f"{case}: {worst}, pooled {covered.mean():.1f}%, {table['not_converged'].max()} not converged", flush=True
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
