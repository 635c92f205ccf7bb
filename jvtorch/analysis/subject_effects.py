"""Each subject's own coefficients and variance, and the curves that they give."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor
lazy from scipy.stats import quantile

from jvtorch.data.cohort import Cohort
from jvtorch.data.composite import AnyCohort
from jvtorch.data.ordering import sort_rows
from jvtorch.fitting.result import Result
from jvtorch.integrals.base import Index, enough
from jvtorch.parameters.blocks import Population
from jvtorch.runtime.tensors import map_tensors

POPULATION_DRAWS, EFFECT_DRAWS = 50, 800


def population_draws(result: Result) -> tuple[Population, int]:
    """Some draws of the population, and how many of a subject's effects to draw at each."""
    count = enough(POPULATION_DRAWS, result.data.subjects)
    return result.population(count), EFFECT_DRAWS // count


def mean_and_interval(draws: Tensor) -> np.ndarray:
    """The mean and the central 95% interval of draws (draws, subjects), as (subjects, 3)."""
    values = draws.T.contiguous().numpy()
    return np.column_stack([values.mean(1), quantile(values, np.array([0.025, 0.975]), method="hazen", axis=1)])


def subject_effects(result: Result, cohort: AnyCohort) -> pd.DataFrame:
    """Posterior means and 95% intervals, given each subject's marker and outcome."""
    blueprint = result.blueprint
    named, visits = blueprint.joint.layout.own_latents, visit_counts(result, cohort)
    if not named:
        return visits

    (population, count), traits = population_draws(result), blueprint.traits(cohort)

    def summarise(chunk: Index, effects: Tensor) -> np.ndarray:
        latents = blueprint.joint.latents(population, effects, traits.select(chunk))
        return np.hstack([mean_and_interval(each(latents[..., each.place].flatten(0, 1))) for each in named.values()])

    table = result.integrator(cohort).map_effects(summarise, population, count, True)
    frame = pd.DataFrame(table, cohort.ids, [name + end for name in named for end in ("", "_lower", "_upper")])
    for prefix, own in zip(result.markers, cohort.markers, strict=True):
        if own.average_fixed is not None:
            frame.loc[own.average_fixed.isnan().any(1).numpy(), frame.columns.str.startswith(f"{prefix}level")] = np.nan
    return pd.concat([visits, frame], axis=1)


def visit_counts(result: Result, cohort: AnyCohort) -> pd.DataFrame:
    """Each subject's values of each marker."""
    parts = zip(result.markers, cohort.markers, strict=True)
    return pd.DataFrame({f"{prefix}visits": own.counts.numpy() for prefix, own in parts}, cohort.ids)


def fitted(result: Result, cohort: Cohort, effects: pd.DataFrame, prefix: str) -> pd.DataFrame:
    """One marker at each visit, beside its posterior mean for the subject and for the population."""
    blueprint = result.blueprint
    joint, mean = blueprint.joint, result.population().average()
    both = joint.centre(mean).repeat(2, len(cohort.counts), 1)
    names = [prefix + name for name in joint.layout.names if name != "inertia"]
    both[0, :, : len(names)] = torch.tensor(effects[names].to_numpy(float))
    designs = map_tensors(lambda design: design[:, None], cohort.visit_designs)
    curves = joint.visit_moments(mean, both[:, cohort.owner], designs)[0][..., 0]
    own, population = (
        curves if joint.curve is None else joint.curve.as_recorded(curves[None], joint.curve.slopes(mean))[0]
    )
    time = blueprint.encoding.time
    frame = cohort.tables.visits[[time] if time else []].assign(observed=cohort.marker.numpy())
    frame = frame.assign(subject_fit=own.numpy(), population_fit=population.numpy())
    tables = cohort.tables  # visits with no order of their own keep the user's
    return frame.iloc[sort_rows(tables.owner, [tables.rows, *([tables.visits[time]] if time else [])])]
