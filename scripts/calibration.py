"""Simulation-based calibration of the default model (Talts et al. 2018).

The default priors are frozen from one pilot cohort. Each replicate draws parameters from them, simulates a
small cohort and refits it by HMC. If all is right, each true value's rank among the draws is uniform.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import numpy as np
import pandas as pd
from scipy.stats import chisquare
from tqdm import tqdm

import jvtorch as jv
from jvtorch.analysis.simulation.simulator import Simulator, seeded
from jvtorch.data.reading import read_cohort
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.fitting.options import Options
from jvtorch.fitting.preparing import prepare
from jvtorch.fitting.run import fit_frozen

BINS = 10


@cache
def pilot(subjects: int) -> tuple[Blueprint, Simulator]:
    """The default model on a ragged cohort of the paper's design."""
    model = jv.JointModel("id", "y ~ t", random="t", outcome="w ~ level + b1 + variance", rounding=0)
    visits = jv.examples.paper_simulation(subjects, seed=1).sample(frac=0.85, random_state=1)
    encoding, cohort = read_cohort(model.specification, visits, None)
    blueprint = prepare(encoding, cohort)[0]
    return blueprint, Simulator(blueprint, cohort, np.random.default_rng(0))


def replicate(subjects: int, options: dict[str, object], seed: int) -> pd.Series:
    """The share of the draws below each true value."""
    blueprint, simulator = pilot(subjects)
    with seeded(seed) as random:
        truth = blueprint.prior().draw(1, random)
        cohort, _ = simulator.draw(truth)
    result = fit_frozen(blueprint, cohort, Options.from_mapping({"seed": seed, "progress": False} | options))
    ranks = (result.draws.flatten(0, 1) < blueprint.joint.report(truth)).double().mean(0)
    return pd.Series(ranks.numpy(), result.names)


def uniformity(ranks: pd.DataFrame) -> pd.DataFrame:
    """For each parameter, the coverage of central intervals and a chi-square test of its ranks."""
    tests = ranks.apply(lambda column: chisquare(np.histogram(column, BINS, (0, 1))[0]).pvalue)
    coverage = {f"coverage_{level}": ((ranks - 0.5).abs() <= level / 200).mean() for level in (50, 95)}
    return pd.DataFrame({"mean_rank": ranks.mean(), **coverage, "p_value": tests})


def main() -> int:
    """Exit with 1 if any parameter's ranks fail at 5%, corrected for their number."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=300)
    parser.add_argument("--subjects", type=int, default=100)
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    run = partial(replicate, arguments.subjects, {"compile": True, "draws": 50})
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
        ranks = pd.DataFrame(
            tqdm(pool.map(run, range(arguments.replicates)), total=arguments.replicates, mininterval=5)
        )
    table = uniformity(ranks)
    passed = table["p_value"].min() > 0.05 / len(table)
    print(table.round(3).to_string(), f"\n{len(ranks)} cohorts: {'passed' if passed else 'FAILED'}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
