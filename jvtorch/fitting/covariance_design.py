"""What a cohort's visit times and designs allow of the marker's covariance."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.errors import InputError
from jvtorch.joint.parameters import JointParameters
from jvtorch.markers.residuals import Residuals
from jvtorch.values import columns

MAX_GRID = 20
LEAST_GAP = 0.01  # below this, the correlation one unit of time apart would underflow
EVEN_GAPS = 1e-3  # visits are evenly spaced if every gap is this close to a multiple of the median one
FIRST_VISITS = 20_000


def learn_residuals(encoding: Encoding, cohort: Cohort) -> Residuals:
    """The typical gap of AR(1), or the grid of unstructured residuals."""
    kind, name = encoding.model.residual, encoding.model.time
    if kind == "independent":
        return Residuals()
    gaps = visit_gaps(cohort, str(name))
    if not gaps.any():
        raise InputError(f"residual={kind!r} needs subjects with more than one visit.")
    if kind == "ar1":
        if (gap := float(gaps[gaps > 0].median())) < LEAST_GAP and not encoding.model.random_inertia:
            raise InputError(
                f"residual_corr is the correlation one unit of {name} apart, but visits are {gap:.2g} apart. "
                f"Give {name} in smaller units."
            )
        is_even = bool(((gaps / gap - (gaps / gap).round()).abs() < EVEN_GAPS).all()) and gaps[gaps > 0].min() > gap / 2
        return Residuals(kind, gap=gap, inertia=("signed" if is_even else "positive") * encoding.model.random_inertia)
    grid = np.unique(cohort.tables.visits[name])
    grid = grid[np.diff(grid, prepend=-np.inf) > 1e-9 * np.ptp(grid)]
    if len(grid) > MAX_GRID:
        raise InputError(
            f"residual='unstructured' needs visits on a common grid of up to {MAX_GRID} times, but {name} has "
            f"{len(grid):,} values. Give the planned wave as `time`, or use residual='ar1'."
        )
    return Residuals(kind, grid=tuple(grid.tolist()))


def visit_gaps(cohort: Cohort, name: str) -> Tensor:
    """The time since the subject's last visit (visits,), and zero at its first. Two visits may not share a time."""
    time, owner = cohort.tables.visits[name], cohort.tables.owner
    follows, gaps = np.diff(owner, prepend=-1) == 0, np.diff(time.to_numpy(), prepend=0)
    if (tied := follows & (gaps == 0)).any():
        raise InputError(
            f"Two visits share {name} = {columns.example(time, tied)}, so their residuals would be one and the same. "
            "Average them, or use residual='independent'."
        )
    return torch.from_numpy(gaps * follows)


def grid_slots(residuals: Residuals, time: pd.Series) -> Tensor:
    """Each time's place on the grid of unstructured residuals."""
    values, grid = torch.tensor(time.to_numpy()), np.array(residuals.grid)
    slots = residuals.slots(values)
    if (off := np.abs(grid[slots.numpy()] - time.to_numpy()) > 1e-8 * np.ptp(grid)).any():
        raise InputError(
            f"{time.name} = {columns.example(time, off)} is not on the grid of the unstructured residuals: "
            f"{', '.join(map(columns.label, residuals.grid))}."
        )
    return slots


def covariances_identify(joint: JointParameters, cohort: Cohort, time: str | None) -> bool:
    """Whether the covariances of a subject's visits tell the parameters of b and of the residuals apart."""
    return any(_has_full_rank(joint, cohort, time, most) for most in (FIRST_VISITS, len(cohort.marker)))


def _has_full_rank(joint: JointParameters, cohort: Cohort, time: str | None, most: int) -> bool:
    """Of the covariances' derivatives in those parameters, at an arbitrary point."""
    residuals, owner = joint.residuals, cohort.owner[:most]
    random = cohort.random[:most] @ joint.effects.coefficient_basis / joint.marker.unit
    variance = cohort.variance[:most] @ joint.marker.log_variance.basis
    sd = (variance @ torch.arange(variance.shape[1]).double().sin() / variance.shape[1]).exp()
    times = torch.tensor(cohort.tables.visits[time].to_numpy()[:most]) if residuals.size else 0 * sd
    q = random.shape[1]
    first, second = torch.tril_indices(q, q) if joint.layout.correlate != "none" else torch.arange(q).expand(2, q)
    pairs = torch.triu_indices(len(residuals.grid), len(residuals.grid), 1)
    gram: Tensor | float = 0.0
    for lag in range(min(MAX_GRID, int(cohort.counts.max()))):
        for late in ((owner[lag:] == owner[: len(owner) - lag]).nonzero()[:, 0] + lag).split(FIRST_VISITS):
            early = late - lag
            distance = ((times[late] - times[early]) / residuals.gap)[:, None]
            correlation, slopes = 0.6**distance, distance * 0.6**distance
            if residuals.kind == "independent":
                correlation, slopes = correlation * (lag == 0), slopes[:, :0]
            elif residuals.kind == "unstructured":
                slots = [residuals.slots(times[each])[:, None] for each in (early, late)]
                correlation, slopes = (
                    0.6 ** (slots[1] - slots[0]).double(),
                    (slots[0] == pairs[0]) & (slots[1] == pairs[1]),
                )
            own = random[early][:, first] * random[late][:, second] + random[early][:, second] * random[late][:, first]
            residual = torch.cat([correlation * (variance[early] + variance[late]), slopes], 1)
            derivatives = torch.cat([own, residual * (sd[early] * sd[late])[:, None]], 1)
            gram = gram + derivatives.T @ derivatives
    assert isinstance(gram, Tensor)
    size = gram.diagonal().sqrt().clamp(min=1e-100)
    return bool(torch.linalg.eigvalsh(gram / size / size[:, None])[0] > 1e-11)
