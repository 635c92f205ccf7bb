"""A fitted model."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from jvtorch.analysis.analysed import Analysed
from jvtorch.analysis.comparisons.loo import compare_loo, require_same_data
from jvtorch.analysis.spreadsheets import keyed
from jvtorch.data.composite import AnyCohort
from jvtorch.errors import InputError
from jvtorch.fitting.result import Result
from jvtorch.report import printing
from jvtorch.runtime.devices import isolated
from jvtorch.storage import checkpoint
from jvtorch.storage.files import write_text
lazy from jvtorch.report.page import render


class Fit[Model](Analysed):
    """Posterior draws and all that follows from them. `JointModel.fit` and `jv.load` make one."""

    def __init__(self, result: Result, cohort: AnyCohort | None, model: Model) -> None:
        super().__init__(result, cohort)
        self.model = model

    @isolated()
    def __repr__(self) -> str:
        return printing.describe_result(self.result)

    @isolated()
    def report(
        self, path: str | os.PathLike[str], *, individuals: bool = False, labels: Mapping[str, str] | None = None
    ) -> None:
        """Write one self-contained HTML page. It shows nothing of any one subject unless `individuals`.

        `labels` gives columns their names and units for the figures, as in `{"sbp": "SBP (mmHg)"}`.
        """
        write_text(path, render(self, individuals, labels))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit to one file, without any subject's rows, id or effects. `jv.load` reads it."""
        if Path(path).expanduser().is_file() and checkpoint.is_checkpoint(path):
            raise InputError(f"{path} is a checkpoint, which saving the fit there would destroy. Choose another path.")
        checkpoint.write(path, self.result)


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
