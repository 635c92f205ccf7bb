"""A fit in ArviZ's container."""

import math
import warnings
from typing import Any

import numpy as np
lazy import arviz

from jvtorch.analysis.comparisons.loo import subject_log_likelihood
from jvtorch.data.composite import AnyCohort
from jvtorch.fitting.result import Result

# Of the log likelihood, in draws times subjects: what thinning aims at, and the most to compute unasked (800 MB).
USUAL_ENTRIES, MOST_ENTRIES = 1_000_000, 100_000_000


def to_arviz(result: Result, cohort: AnyCohort | None, at_any_size: bool, individuals: bool) -> Any:
    """See `Fit.to_arviz`. Without a cohort there is no log likelihood."""
    names = _variable_names(result.names)
    groups = {"posterior": dict(zip(names, result.draws.permute(2, 0, 1).numpy().copy(), strict=True))}
    if result.statistics:
        groups["sample_stats"] = {name: each.numpy().copy() for name, each in result.statistics.items()}
    tree = arviz.from_dict(groups)
    if cohort is None:
        return tree

    chains, draws, _ = result.draws.shape
    # ArviZ sizes its tails by the whole posterior's ESS. With fewer draws than `least`, its k-hat gives false alarms.
    least, size = 10 * math.sqrt(chains * draws), len(cohort.counts)
    count = min(draws, math.ceil(max(least, USUAL_ENTRIES / size * (not result.run.rule.by_points)) / chains))
    if (entries := chains * count * size) > MOST_ENTRIES and not at_any_size:
        warnings.warn(
            f"The log likelihood of {size:,} subjects would take {8 * entries / 1e9:.1f} GB, so it is left out. "
            "fit.loo() needs no such memory. Give log_likelihood=True to have it, or False to do without.",
            stacklevel=4,
        )
        return tree
    kept = np.linspace(0, draws - 1, count).round().astype(int)
    table = subject_log_likelihood(result, cohort, result.blueprint.joint.restore(result.draws[:, kept].flatten(0, 1)))
    # A subject with nothing observed has a constant, which ArviZ refuses.
    rows = np.flatnonzero(((cohort.counts > 0) | cohort.outcome.isfinite()).numpy())
    table = table if len(rows) == len(table) else table[rows]
    dimension, labels = ("subject", np.asarray(cohort.ids[rows])) if individuals else ("subject_row", rows)
    tree["log_likelihood"] = arviz.dict_to_dataset(
        {"observed": table.T.reshape(chains, count, -1)},
        dims={"observed": [dimension]},
        coords={"draw": tree.posterior["draw"].to_numpy()[kept], dimension: labels},
        check_conventions=False,
    )
    return tree


def _variable_names(names: list[str]) -> list[str]:
    """A slash separates the groups of a `DataTree`, so no variable may have one."""
    taken, renamed = set(names), []
    for name in names:
        new = name.replace("/", "÷")
        while new != name and new in taken:
            new += "_"
        taken.add(new)
        renamed.append(new)
    return renamed
