"""Walk a cohort's subjects in chunks, so that memory never grows with subjects times draws."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from jvtorch.fitting.blueprint import Reduced
from jvtorch.integrals.draws import draw_deviations
from jvtorch.integrals.integrand import Integrand
from jvtorch.integrals.quadrature import stretched_rule
from jvtorch.joint.parametrisation import Population
from jvtorch.markers.series import Subjects
from jvtorch.runtime.threads import in_threads

type Table = np.ndarray | Tensor  # (a chunk's subjects, ...)
CHUNK_ENTRIES = 130_000  # draws times nodes times subjects
PLACEMENT_STEPS = 4
EFFECT_NODES = 21
MANY_SUBJECTS = 5000


def enough(draws: int, subjects: int) -> int:
    """Down to a quarter of `draws` for a fit to many subjects, whose posterior is narrow and close to normal."""
    return round(draws * min(1, max(0.25, MANY_SUBJECTS / subjects)))


def map_integrands(
    function: Callable[[slice, Integrand], Table],
    reduced: Reduced,
    population: Population,
    nodes: int,
    with_outcome: bool = True,
    dtype: torch.dtype = torch.float64,
    count: int = 0,
) -> np.ndarray:
    """`function` of each chunk's subjects and their integrand at every draw, `in_threads`, as one table.

    It may go on to take `count` draws of the effects for each.
    """
    structure, subjects = reduced.structure, reduced.subjects
    form = structure.form() if with_outcome else structure.form().without_outcome()
    coefficients = structure.coefficients(population)

    def visit(chunk: slice) -> Table:
        return function(chunk, Integrand(form, coefficients, subjects.select(chunk).ready(dtype)))

    points, table = max(form.evaluations(nodes), count), None
    chunks = list(_chunks(subjects, points, CHUNK_ENTRIES // len(population.mean), 8 // form.points))
    for chunk, rows in zip(chunks, map(np.asarray, in_threads(visit, chunks)), strict=True):
        table = np.empty((len(subjects.visits), *rows.shape[1:]), rows.dtype) if table is None else table
        table[chunk] = rows
    assert table is not None
    return table


def _chunks(subjects: Subjects, points: int, entries: int, least: int) -> Iterator[slice]:
    """Runs of subjects with about so many entries. Where rows are kept, a long series ends a run that it would pad."""
    costs, start = points + (subjects.visits * (subjects.padding() > 0)).numpy(), 0
    while start < len(costs):
        longest = np.maximum.accumulate(costs[start : start + max(1, entries // points)])
        size = max(1, least, int((longest * np.arange(1, len(longest) + 1) <= entries).sum()))
        yield slice(start, start + size)
        start += size


def map_effects(
    function: Callable[[slice, Tensor], Table],
    reduced: Reduced,
    population: Population,
    count: int,
    with_outcome: bool,
    nodes: int = 0,
    dtype: torch.dtype = torch.float64,
) -> np.ndarray:
    """`function` of each chunk's subjects and their (b, u) in the user's units, (draws, count, subjects, q + 1).

    The random numbers are fixed, and the same for every subject.
    """
    maps, draws, nodes = reduced.structure.parametrisation, len(population.mean), max(nodes, EFFECT_NODES)
    shifts = (torch.arange(draws, dtype=torch.float64) * 0.6180339887 + 0.5) % 1 - 0.5
    rule, centre = stretched_rule(nodes, PLACEMENT_STEPS, dtype, shifts), maps.user_centre(population)

    def visit(chunk: slice, integrand: Integrand) -> Table:
        deviations = draw_deviations(integrand, rule, count, torch.Generator().manual_seed(0))
        return function(chunk, centre[:, None, None] + deviations.double() @ maps.effect_basis.T)

    return map_integrands(visit, reduced, population, nodes, with_outcome, dtype, count)
