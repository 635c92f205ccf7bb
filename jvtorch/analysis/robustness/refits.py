"""Run the rivals' fits in parallel, and keep each one's result."""

import hashlib
import json
import os
import warnings
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tqdm.auto import tqdm
lazy from joblib import Parallel, delayed

from jvtorch.analysis.robustness.editing import Variant
from jvtorch.analysis.variability import Effect, variability_effects
from jvtorch.data.reading import read_cohort
from jvtorch.errors import InputError
from jvtorch.fitting.keeper import Keeper
from jvtorch.fitting.options import Options
from jvtorch.fitting.run import fit_cohort
from jvtorch.formulas.composite import specify
from jvtorch.runtime.devices import isolated
from jvtorch.storage.files import write_text
from jvtorch.storage.resuming import exclusive
from jvtorch.version import __version__

QUICK_DRAWS, MOST_DRAWS = 1200, 1000  # of SVI; and for each chain of HMC, where it steps in


class Refit(NamedTuple):
    """One that failed has its reason, and no effects."""

    effects: list[Effect]
    method: str
    failure: str = ""


def refit(variant: Variant, options: Options) -> Refit:
    """SVI that cannot be trusted gives way to HMC."""
    attempts = [options]
    if options.method == "svi":
        attempts = [
            replace(options, draws=options.draws or QUICK_DRAWS),
            replace(options, method="hmc", draws=None, max_draws=MOST_DRAWS),
        ]
    with warnings.catch_warnings(action="ignore"), isolated():  # the original fit has given them
        try:
            data = read_cohort(specify(**variant.arguments), variant.visits, variant.subjects)
            for each in attempts:
                result, _ = fit_cohort(*data, Keeper(each), variant.prior_width)
                if not result.problems:
                    return Refit(variability_effects(result), each.method)
        except (InputError, RuntimeError) as error:  # torch raises the second for a matrix that it cannot factor
            return Refit([], options.method, " ".join(str(error).split()))
    return Refit([], each.method, f"It did not converge: {'; '.join(result.problems)}.")


def run_refits(
    variants: Mapping[str, Variant], options: Options, workers: int, folder: str | os.PathLike[str] | None, data: object
) -> dict[str, Refit]:
    """A `folder` keeps each finished one, under a digest of `data` and of all else that decides it."""
    quiet, paths, found = replace(options, progress=False), dict[str, Path](), dict[str, Refit]()
    for name, variant in variants.items() if folder is not None else ():
        identity = __version__, name, variant.arguments, data, quiet
        paths[name] = (
            Path(folder or "").expanduser() / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}.json"
        )
    with exclusive(Path(folder).expanduser() / "robustness") if folder is not None else nullcontext():
        for name, path in paths.items():
            with suppress(OSError, ValueError, TypeError):  # what is missing or damaged is fitted again
                effects, method, failure = json.loads(path.read_bytes())
                found[name] = Refit([Effect(*each) for each in effects], method, failure)
        jobs = [delayed(_named)(name, each, quiet) for name, each in variants.items() if name not in found]
        pool = Parallel(max(1, min(workers, len(jobs))), return_as="generator_unordered", batch_size=1, max_nbytes=None)
        bar = {"desc": "rival explanations", "total": len(variants), "initial": len(found), "unit": " fits"}
        for name, result in tqdm(pool(jobs), disable=not options.progress, **bar):
            found[name] = result
            if name in paths:
                write_text(paths[name], json.dumps(result))
    return {name: found[name] for name in variants}


def _named(name: str, variant: Variant, options: Options) -> tuple[str, Refit]:
    return name, refit(variant, options)
