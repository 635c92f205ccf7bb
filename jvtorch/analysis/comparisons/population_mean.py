"""The marker's population mean by naive least squares and by GEE, through statsmodels."""

import warnings
from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
lazy from statsmodels.genmod import cov_struct
lazy from statsmodels.genmod.generalized_estimating_equations import GEE
lazy from statsmodels.regression.linear_model import OLS

from jvtorch.analysis.comparisons.comparators import methods_table, wald_table
from jvtorch.analysis.occasions import Occasions
from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.data.composite import AnyCohort, AnyEncoding
from jvtorch.errors import InputError, require_known
from jvtorch.fitting.covariance_design import MAX_GRID
from jvtorch.fitting.pilot import marker_parameters
from jvtorch.fitting.subjects import WorkingVisits
from jvtorch.parameters.prefixes import prefixed

WORKING = ("independence", "exchangeable", "ar1", "unstructured")
UNSETTLED = "the iterations did not settle. Choose a simpler working correlation"


def population_mean(encoding: AnyEncoding, cohort: AnyCohort, working: Sequence[str]) -> pd.DataFrame:
    """See `JointModel.population_mean`."""
    parts = zip(encoding.model.markers, encoding.markers, cohort.markers, strict=True)
    tables = [
        _of_marker(part, own, working).rename(index=partial(prefixed, prefix), level=1) for prefix, part, own in parts
    ]
    return pd.concat(tables).loc[list(tables[0].index.unique(0))]


def _of_marker(encoding: Encoding, cohort: Cohort, working: Sequence[str]) -> pd.DataFrame:
    working = [working] if isinstance(working, str) else working
    require_known("working correlation", working, WORKING)
    joint, order = marker_parameters(encoding, cohort, cohort.marker), cohort.tables.time_order(encoding.time)
    _, design, marker = (each.numpy()[order] for each in WorkingVisits.of(joint, cohort))
    structures = (cov_struct.Independence, cov_struct.Exchangeable, cov_struct.Autoregressive, cov_struct.Unstructured)
    fits = {"least squares": OLS(marker, design).fit()}
    for name, structure in zip(WORKING, structures, strict=True):
        if name in working:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                correlation = structure(grid=True) if name == "ar1" else structure()
                waves = _waves(encoding, cohort, name)[order] if name in WORKING[2:] else None
                fits[f"GEE, {name}"] = GEE(marker, design, cohort.tables.owner, waves, cov_struct=correlation).fit()
    basis, names, tables = joint.marker.mean.basis.numpy(), [f"mean[{name}]" for name in encoding.fixed.names], {}
    for method, found in fits.items():
        estimate = joint.marker.mean.origin.numpy() + basis @ found.params
        se = np.sqrt(np.diag(basis @ found.cov_params() @ basis.T))
        settled = getattr(found, "converged", True) and np.isfinite(se).all()
        known, subjects = 1 if settled else np.nan, int((cohort.counts > 0).sum())
        tables[method] = wald_table(known * estimate, known * se, names, subjects), "" if settled else UNSETTLED
    return methods_table(tables)


def _waves(encoding: Encoding, cohort: Cohort, working: str) -> np.ndarray:
    if encoding.time is None or (time := cohort.tables.visits[encoding.time]).isna().any():
        raise InputError(f"The working correlation {working!r} needs a `time` at every visit, to put them in order.")
    if len(Occasions.of(cohort.tables, encoding.time).time) < len(time):
        raise InputError(
            f"Some visits of one subject share their {encoding.time}, and so have no order for the working "
            f"correlation {working!r}. Average them, or use 'exchangeable'."
        )
    waves = np.unique(time, return_inverse=True)[1]
    if working == "unstructured" and waves.max() >= MAX_GRID:
        raise InputError(f"An unstructured working correlation needs a common grid of up to {MAX_GRID} times.")
    return waves
