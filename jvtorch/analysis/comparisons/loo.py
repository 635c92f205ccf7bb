"""Leave-one-subject-out comparison, by Pareto-smoothed importance sampling."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.analysis.table import Table
from jvtorch.data.composite import AnyCohort
from jvtorch.data.ordering import sort_rows
from jvtorch.errors import ConvergenceWarning, InputError
from jvtorch.fitting.composite import AnyBlueprint
from jvtorch.fitting.result import Result
from jvtorch.inference.diagnostics import MAX_PARETO_K, smooth_weights
from jvtorch.integrals.base import enough
from jvtorch.parameters.blocks import Population

# One subject matters less in a larger cohort, so its weights are flatter and fewer draws serve.
LEAST_DRAWS, MOST_DRAWS, DRAWS_TIMES_SUBJECTS = 400, 2000, 500_000
EVEN_WEIGHTS = 0.5  # log weights with a smaller range have no tail to smooth, and get no k-hat


def pointwise_loo(result: Result, cohort: AnyCohort) -> pd.DataFrame:
    """Each subject's expected log predictive density with its own effects integrated out, and its k-hat."""
    size = len(cohort.counts)
    most = LEAST_DRAWS if result.run.rule.by_points else MOST_DRAWS
    population = result.population(int(np.clip(DRAWS_TIMES_SUBJECTS // size, enough(LEAST_DRAWS, size), most)))
    table = result.integrator(cohort).map_likelihoods(_terms, population)
    table[cohort.outcome.isnan().numpy(), 1] = np.nan
    frame = pd.DataFrame(table, cohort.ids, ["elpd", "elpd_outcome", "p_loo", "pareto_k"])
    if high := int((frame["pareto_k"] > MAX_PARETO_K).sum()):
        message = f"Pareto k-hat exceeds {MAX_PARETO_K} for {high} subjects, so their LOO terms are unreliable."
        warnings.warn(f"{message} fit.loo(pointwise=True) shows which.", ConvergenceWarning, stacklevel=6)
    return frame


def subject_log_likelihood(result: Result, cohort: AnyCohort, population: Population) -> np.ndarray:
    """Of each subject's marker and outcome, with its own effects integrated out, (subjects, draws)."""
    return result.integrator(cohort).map_likelihoods(lambda joint, marker: joint, population)


def _terms(joint: Tensor, marker: Tensor) -> Tensor:
    """The columns of `pointwise_loo`, (subjects, 4)."""
    smoothed, pareto_k = (-joint).log_softmax(1), torch.full_like(joint[:, 0], torch.nan)
    if (uneven := joint.amax(1) - joint.amin(1) > EVEN_WEIGHTS).any():
        smoothed[uneven], pareto_k[uneven] = map(torch.tensor, smooth_weights(-joint[uneven].numpy()))
    elpd, in_sample = (joint + smoothed).logsumexp(1), joint.logsumexp(1) - np.log(joint.shape[1])
    return torch.column_stack([elpd, elpd - (marker + smoothed).logsumexp(1), in_sample - elpd, pareto_k])


def _total(values: pd.Series) -> tuple[float, float]:
    return values.sum(min_count=1), values.std() * values.count() ** 0.5


def summarise_loo(pointwise: pd.DataFrame) -> pd.DataFrame:
    """One row of totals."""
    row = dict(
        zip(
            ("elpd", "se", "elpd_outcome", "se_outcome"),
            _total(pointwise["elpd"]) + _total(pointwise["elpd_outcome"]),
            strict=True,
        )
    )
    high = int((pointwise["pareto_k"] > MAX_PARETO_K).sum())
    return Table([row | {"p_loo": pointwise["p_loo"].sum(), "high_pareto_k": high}], ["loo"])


def require_same_data(cohorts: Mapping[str, AnyCohort], blueprints: Mapping[str, AnyBlueprint]) -> None:
    """Densities compare only if they are of the same numbers."""
    (first_name, first), *others = ((name, _what_is_scored(cohorts[name], blueprints[name])) for name in cohorts)
    for name, other in others:
        for what in (what for what in first if first[what] != other[what]):
            raise InputError(
                f"The fits {first_name!r} and {name!r} differ in their {what}, so LOO cannot compare them."
            )


def _what_is_scored(cohort: AnyCohort, blueprint: AnyBlueprint) -> dict[str, list[Any]]:
    """In no order of the parts. Ratings, censored values, classes and counts have probabilities, not densities."""
    markers, censored, outcomes, times = [], [], [], []
    for part, own in zip(blueprint.markers, cohort.markers, strict=True):
        side, values = part.instrument(own.limits).read(own.marker).side, own.marker.numpy() + 0.0
        markers.append(values[sort_rows(own.tables.owner, [values])].tobytes())
        censored.append((part.encoding.model.distribution == "ordinal", 0 if side is None else int(side.abs().sum())))
    for block, own in zip(blueprint.joint.outcomes, cohort.outcomes, strict=True):
        value, _, *follow_up, _ = (each.nan_to_num(-1).tolist() for each in own.observations)
        outcomes.append(value)
        times.append((block.family.is_continuous, follow_up))
    return {
        "subjects": cohort.ids.tolist(),
        "visits": cohort.counts.tolist(),
        "marker values or transform": sorted(markers),
        "`limits` or use of an ordinal marker (a probability is not a density; use fit.check())": sorted(censored),
        "outcomes (a missing covariate leaves an outcome out)": sorted(outcomes),
        "kind of outcome, or its times": sorted(times),
    }


def compare_loo(pointwise: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """The models from best to worst, each against the best, with the paired standard error."""
    table = pd.concat([summarise_loo(each) for each in pointwise.values()]).set_axis(
        pd.Index(list(pointwise), name="model")
    )
    table = table.sort_values("elpd", ascending=False, kind="stable")
    best = pointwise[table.index[0]]
    for column, end in (("elpd", ""), ("elpd_outcome", "_outcome")):
        table[[f"difference{end}", f"se_difference{end}"]] = [
            _total(pointwise[name][column] - best[column]) for name in table.index
        ]
    order = [name + end for end in ("", "_outcome") for name in ("elpd", "se", "difference", "se_difference")]
    return table[[*order, "p_loo", "high_pareto_k"]]
