"""A fitted model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jvtorch.analysis.analysed import Analysed
from jvtorch.analysis.comparisons.loo import compare_loo, require_same_data
from jvtorch.analysis.robustness.editing import Variant
from jvtorch.analysis.robustness.refits import run_refits
from jvtorch.analysis.robustness.rivals import rival_variants
from jvtorch.analysis.spreadsheets import keyed
from jvtorch.analysis.variability import variability_effects
from jvtorch.data.composite import AnyCohort
from jvtorch.data.frames import indexed_columns
from jvtorch.errors import InputError
from jvtorch.fitting.options import Options, require_count
from jvtorch.fitting.result import Result
from jvtorch.report import printing
from jvtorch.report.methods import methods
from jvtorch.runtime.devices import default_workers, isolated
from jvtorch.storage.checkpoint import is_checkpoint, write
from jvtorch.storage.files import write_text
lazy from jvtorch.report.page import render
lazy from jvtorch.report.robustness import Robustness

type Frames = tuple[pd.DataFrame, pd.DataFrame | None]


class Fit[Model](Analysed):
    """Posterior draws and all that follows from them. `JointModel.fit` and `jv.load` make one."""

    def __init__(self, result: Result, cohort: AnyCohort | None, model: Model, frames: Frames | None = None) -> None:
        super().__init__(result, cohort)
        self.model = model
        self._frames = frames and (
            frames[0].copy(deep=False),
            None if frames[1] is None else frames[1].copy(deep=False),
        )

    @isolated()
    def __repr__(self) -> str:
        return printing.describe_result(self.result, self.failed_checks)

    @isolated()
    def robustness(
        self, *, workers: int | None = None, checkpoint: str | os.PathLike[str] | None = None, **options: Any
    ) -> Robustness:
        """Refit under each rival explanation of the variability effect that applies, and say whether it holds.

        Parameters
        ----------
        workers
            How many fits run at once. By default one for each core, or one in all on a GPU.
        checkpoint
            A folder that keeps each finished refit, so that the same call resumes.
        **options
            Those of `JointModel.fit`. By default the refits use this fit's seed and SVI, which gives way to HMC where
            it cannot be trusted.
        """
        result, cohort, model = self.result, self.cohort, self.result.blueprint.encoding.model
        if not (original := variability_effects(result)):
            raise InputError("The outcome has no variability term, such as `sd` or `log_variance`, to put to the test.")
        if result.problems or any(np.isnan(each.low) for each in original):
            raise InputError("This fit has not converged, so it has no effect to put to the test. Print it to see why.")
        settings = Options.for_refits({"method": "svi", "seed": self.seed} | options)
        require_count("workers", workers := default_workers(settings.device) if workers is None else workers)
        assert self._frames is not None
        visits, subjects = self._frames
        start = Variant(model.arguments(), indexed_columns(visits, "visits", model.subject), subjects)
        refits = run_refits(
            rival_variants(result, cohort, start), settings, workers, checkpoint, result.data.fingerprint
        )
        return Robustness(result.blueprint.encoding, original, result.run.method, refits)

    @isolated()
    def methods(self, labels: Mapping[str, str] | None = None) -> str:
        """A methods paragraph for a paper, with its references. Read it over before you use it."""
        text, references = methods(self.result, labels)
        return "\n\n".join([text, "\n".join(references)])

    @isolated()
    def report(
        self,
        path: str | os.PathLike[str],
        *,
        individuals: bool = False,
        labels: Mapping[str, str] | None = None,
        robustness: Robustness | None = None,
    ) -> None:
        """Write one self-contained HTML page. It shows nothing of any one subject unless `individuals`.

        `labels` gives columns their names and units, as in `{"sbp": "SBP (mmHg)"}`. `robustness` adds the result of
        this fit's `robustness()`.
        """
        if robustness is not None and getattr(robustness, "original", None) != variability_effects(self.result):
            raise InputError("`robustness` takes what this same fit's robustness() gave.")
        write_text(path, render(self, individuals, labels, robustness))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit to one file, without any subject's rows, id or effects. `jv.load` reads it."""
        if Path(path).expanduser().is_file() and is_checkpoint(path):
            raise InputError(f"{path} is a checkpoint, which saving the fit there would destroy. Choose another path.")
        write(path, replace(self.result, failed_checks=self.failed_checks))


def compare(fits: Mapping[str, Fit] | Sequence[Fit]) -> pd.DataFrame:
    """Fits of the same data from best to worst by `Fit.loo`, each with its difference from the best."""
    named = dict(fits) if isinstance(fits, Mapping) else {f"model {number}": fit for number, fit in enumerate(fits, 1)}
    if len(named) < 2 or not all(isinstance(fit, Fit) for fit in named.values()):
        raise InputError("`compare` takes two or more fits, in a list or a dictionary by name.")
    blueprints = {name: fit.result.blueprint for name, fit in named.items()}
    require_same_data({name: fit.cohort for name, fit in named.items()}, blueprints)
    table = compare_loo({name: fit.loo(pointwise=True) for name, fit in named.items()})
    if all(fit.result.maximum for fit in named.values()):
        criteria = {name: (fit.log_likelihood, fit.aic, fit.bic) for name, fit in named.items()}
        table[["log_likelihood", "aic", "bic"]] = [criteria[name] for name in table.index]
    return keyed(table.assign(converged=[named[name].converged for name in table.index]))
