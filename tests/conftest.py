import math
import os
import warnings
from pathlib import Path

import pytest
import torch

import jvtorch as jv
from jvtorch.fitting import compiling
from jvtorch.inference import importance, sampler, svi

ROOT = Path(__file__).resolve().parent.parent
os.environ.setdefault("JVTORCH_CACHE", str(ROOT / ".pytest_cache" / "kernels"))
torch.set_num_threads(1)  # the tests run in parallel processes
# So that no test depends on which kernels another has left in the cache.
compiling.COMPILE_FROM |= {"hmc": 750, "svi": 2000}  # each further kind of model would take a minute to compile
compiling.PAYS_FROM = compiling.PAYS_BY_POINTS = compiling.COMPILE_FROM
compiling.MOST_SURROUNDED = 0


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference posteriors, which are not ours to distribute."""
    folder = Path(os.environ.get("JVTORCH_SHARED", ROOT.parent / "shared"))
    if not (folder / "cases").is_dir():
        pytest.skip(f"no reference data in {folder}; set JVTORCH_SHARED")
    return folder


@pytest.fixture
def hurried(monkeypatch):
    """Cut runs short, for tests of what goes in and comes out, not of the posterior."""
    monkeypatch.setattr(compiling, "COMPILE_FROM", dict.fromkeys(compiling.COMPILE_FROM, math.inf))
    monkeypatch.setattr(sampler, "WINDOWS", (8,))
    monkeypatch.setattr(sampler, "LEAST_WINDOW", 6)
    monkeypatch.setattr(sampler, "FINAL_WINDOW", 2)
    monkeypatch.setattr(sampler, "MAX_STEPS", 2)
    monkeypatch.setattr(sampler, "RETRIES", 0)
    monkeypatch.setattr(sampler, "FIRST_DRAWS", 12)
    monkeypatch.setattr(sampler, "LEAST_TOTAL_DRAWS", 12)
    monkeypatch.setattr(sampler, "shortfall", lambda diagnostics: 0)
    monkeypatch.setattr(svi, "MAX_STAGES", 1)
    monkeypatch.setattr(importance, "GLANCE_FROM", 0)
    monkeypatch.setattr(importance, "GLANCE", 30)
    monkeypatch.setattr(importance, "LEAST_ROUND", 30)
    monkeypatch.setattr(importance, "ROUND_PER_DIMENSION", 1)
    monkeypatch.setattr(importance, "DRAWS_PER_EFFECTIVE", math.inf)
    monkeypatch.setattr(importance, "CLEAR_PARETO_K", math.inf)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jv.ConvergenceWarning)
        yield


@pytest.fixture(scope="session")
def paper():
    return jv.examples.paper_simulation(1000, seed=3)


@pytest.fixture(scope="session")
def paper_fit(paper):
    return jv.examples.PAPER_MODEL.fit(paper, seed=1, progress=False)


@pytest.fixture
def small():
    """Sixty subjects with a text and a numeric covariate."""
    visits = jv.examples.paper_simulation(60, seed=5)
    return visits.assign(sex=(visits["id"] % 2).map({0: "female", 1: "male"}), age=60.0 + visits["id"] * 7 % 23)
