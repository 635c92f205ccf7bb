"""The folder that `jvtorch fit` writes: it belongs to one model and one data set, and holds the results of one run."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from jvtorch.data.reading import read_cohort
from jvtorch.errors import InputError
from jvtorch.fit import Fit
from jvtorch.fitting.result import Result
from jvtorch.formulas.composite import Model
from jvtorch.storage import checkpoint
from jvtorch.storage.files import replacing_together, require_file, write_text
from jvtorch.storage.resuming import data_difference, deferred_signals, exclusive, model_settings, settings_difference

SUMMARY, FIT, REPORT = RESULTS = ("summary.csv", "fit.jvt", "report.html")
# A quick look and the final answer may share a folder.
CHECKPOINTS = {"hmc": "checkpoint.jvt", "svi": "checkpoint-svi.jvt", "ml": "checkpoint-ml.jvt"}
REFITS = "robustness"  # a folder
FILES = (*RESULTS, *CHECKPOINTS.values())


def require_apart(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    """Refuse an output that is an input, under any name or link."""
    read = [path for path in inputs if path.exists()]
    for output in filter(Path.exists, outputs):
        for path in filter(output.samefile, read):
            raise InputError(f"The input {path} would be overwritten by the output {output}. Choose another --out.")


def saved_runs(folder: Path) -> list[Path]:
    """The saved fit and the checkpoints that a folder holds."""
    return [folder / name for name in (FIT, *CHECKPOINTS.values()) if (folder / name).exists()]


@contextmanager
def claimed(folder: Path, model: Model, visits: pd.DataFrame, subjects: pd.DataFrame | None) -> Iterator[None]:
    """Keep other commands from a folder, and refuse one that holds the results of anything else."""
    with exclusive(folder / FIT):
        for name in FILES:
            require_file(folder / name)
        if paths := saved_runs(folder):
            with warnings.catch_warnings(action="ignore"):  # the fit gives them
                encoding, cohort = read_cohort(model, visits, subjects)
            for path in paths:
                _require_same_analysis(path, encoding.model, cohort.tables.fingerprint())
        elif found := [name for name in RESULTS if (folder / name).exists()]:
            raise InputError(
                f"{folder} holds {' and '.join(found)}, with no fit or checkpoint to show what of. "
                "Choose another --out, or move what would be overwritten."
            )
        yield


def _require_same_analysis(path: Path, model: Model, fingerprint: dict[str, str]) -> None:
    try:
        saved = checkpoint.read(path)
    except InputError as error:
        raise InputError(f"{str(error).rstrip('.')}. Choose another --out, or move that file.") from None
    difference = settings_difference(model_settings(saved.blueprint.encoding.model), model_settings(model))
    own = saved.data.fingerprint if isinstance(saved, Result) else saved.fingerprint
    if difference := difference or data_difference(own, fingerprint):
        held = ", ".join(name for name in FILES if (path.parent / name).exists())
        raise InputError(
            f"{path} belongs to another analysis: {difference}. Choose another --out, or delete {held} to start afresh."
        )


def write_results(folder: Path, fit: Fit, report_options: Mapping[str, Any]) -> None:
    """Replace all the results in a `claimed` folder, or none."""
    try:
        with replacing_together(folder, RESULTS, deferred_signals()) as staging:
            write_text(staging / SUMMARY, fit.summary().to_csv(lineterminator="\n"))
            fit.save(staging / FIT)
            fit.report(staging / REPORT, **report_options)
    except OSError as error:
        raise InputError(
            f"Cannot write the results in {folder}: {error.strerror or error}. None was replaced. "
            "Once that is mended, the same command writes them."
        ) from None
