"""Each subject's own coefficients and variance, and the curves that they give."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.data.cohort import Cohort
from jvtorch.data.ordering import sort_rows
from jvtorch.fitting.result import Result
from jvtorch.integrals.chunks import enough, map_effects
from jvtorch.joint.parametrisation import Population

POPULATION_DRAWS, EFFECT_DRAWS = 50, 800


def population_draws(result: Result) -> tuple[Population, int]:
    """Some draws of the population, and how many of a subject's effects to draw at each."""
    count = enough(POPULATION_DRAWS, result.data.subjects)
    return result.population(count), EFFECT_DRAWS // count


def mean_and_interval(draws: Tensor) -> np.ndarray:
    """The mean and the central 95% interval of draws (draws, subjects), as (subjects, 3)."""
    ordered = np.sort(draws.T.contiguous().numpy(), axis=1)
    places = np.clip(np.array([0.025, 0.975]) * ordered.shape[1] - 0.5, 0, ordered.shape[1] - 1)
    below, share = places.astype(int), places % 1
    above = np.minimum(below + 1, ordered.shape[1] - 1)
    return np.column_stack([ordered.mean(1), ordered[:, below] * (1 - share) + ordered[:, above] * share])


def subject_effects(result: Result, cohort: Cohort) -> pd.DataFrame:
    """Posterior means and 95% intervals, given each subject's marker and outcome."""
    blueprint = result.blueprint
    names = list(blueprint.named_effects(result.spread.centre))
    if not names:
        return pd.DataFrame({"visits": cohort.counts.numpy()}, cohort.ids)

    reduced, (population, count), run = result.reduce(cohort), population_draws(result), result.run
    traits = blueprint.traits(cohort)

    def summarise(chunk: slice, effects: Tensor) -> np.ndarray:
        latents = blueprint.maps.latents(population, effects, traits.select(chunk))
        return np.hstack([mean_and_interval(each) for each in blueprint.named_effects(latents.flatten(0, 1)).values()])

    table = map_effects(summarise, reduced, population, count, True, run.nodes, run.dtype)
    frame = pd.DataFrame(table, cohort.ids, [name + end for name in names for end in ("", "_lower", "_upper")])
    if cohort.average_fixed is not None:
        frame.loc[cohort.average_fixed.isnan().any(1).numpy(), frame.columns.str.startswith("level")] = np.nan
    frame.insert(0, "visits", cohort.counts.numpy())
    return frame


def fitted(result: Result, cohort: Cohort, effects: pd.DataFrame) -> pd.DataFrame:
    """The marker at each visit beside its posterior mean for the subject and for the population."""
    blueprint = result.blueprint
    mean = blueprint.maps.user_mean(result.population()).mean(0)
    deviations = torch.tensor(effects[blueprint.coefficient_names].to_numpy(float)) - blueprint.maps.twins @ mean
    population = cohort.fixed @ mean
    own = population + (cohort.random * deviations[cohort.owner]).sum(1)
    time = blueprint.encoding.time
    frame = cohort.tables.visits[[time] if time else []].assign(observed=cohort.marker.numpy())
    frame = frame.assign(subject_fit=own.numpy(), population_fit=population.numpy())
    tables = cohort.tables  # visits with no order of their own keep the user's
    return frame.iloc[sort_rows(tables.owner, [tables.rows, *([tables.visits[time]] if time else [])])]
