"""Walk a cohort's subjects in chunks, so that memory never grows with subjects times draws."""

from collections.abc import Iterator

import torch
from torch import Tensor

from jvtorch.blueprint import Reduced
from jvtorch.density.effects import draw_deviations
from jvtorch.density.integral import Integrand
from jvtorch.density.parameters import Population
from jvtorch.density.quadrature import stretched_rule

CHUNK_ENTRIES = 130_000  # draws times nodes times subjects
PLACEMENT_STEPS = 4
EFFECT_NODES = 21
MANY_SUBJECTS = 5000


def enough(draws: int, subjects: int) -> int:
    """Down to a quarter of `draws` for a fit to many subjects, whose posterior is narrow and close to normal."""
    return round(draws * min(1, max(0.25, MANY_SUBJECTS / subjects)))


def integrands(
    reduced: Reduced,
    population: Population,
    nodes: int,
    with_outcome: bool = True,
    dtype: torch.dtype = torch.float64,
    count: int = 0,
) -> Iterator[tuple[slice, Integrand]]:
    """Each chunk's subjects, and their integrand at every draw. `count` draws of the effects may follow for each."""
    structure, subjects = reduced.structure, reduced.subjects
    form = structure.form() if with_outcome else structure.form().without_outcome()
    coefficients = structure.coefficients(population)
    rows = int(subjects.visits.mean()) if subjects.padding() else 0
    each = max(form.points * (nodes if form.random_variance else 1), count) + rows
    size = max(8 // form.points, 1, CHUNK_ENTRIES // (each * len(population.mean)))
    for start in range(0, len(subjects.visits), size):
        chunk = slice(start, start + size)
        yield chunk, Integrand(form, coefficients, subjects.select(chunk).ready(dtype))


def effect_draws(
    reduced: Reduced,
    population: Population,
    count: int,
    with_outcome: bool,
    nodes: int = 0,
    dtype: torch.dtype = torch.float64,
) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's subjects and their (b, u) in the user's units, (draws, count, subjects, q + 1).

    The random numbers are fixed, and the same for every subject.
    """
    maps, draws, nodes = reduced.structure.parametrisation, len(population.mean), max(nodes, EFFECT_NODES)
    shifts = (torch.arange(draws, dtype=torch.float64) * 0.6180339887 + 0.5) % 1 - 0.5
    rule, centre = stretched_rule(nodes, PLACEMENT_STEPS, dtype, shifts), maps.user_centre(population)
    for chunk, integrand in integrands(reduced, population, nodes, with_outcome, dtype, count):
        deviations = draw_deviations(integrand, rule, count, torch.Generator().manual_seed(0))
        yield chunk, centre[:, None, None] + deviations.double() @ maps.effect_basis.T
