"""Walk a cohort's subjects in chunks, so that memory never grows with subjects times draws."""

from collections.abc import Iterator

import torch
from torch import Tensor

from jvtorch.blueprint import Reduced
from jvtorch.density.effects import draw_deviations
from jvtorch.density.integral import Integrand
from jvtorch.density.parameters import Population
from jvtorch.density.quadrature import stretched_rule
from jvtorch.tensors import map_tensors

CHUNK_ENTRIES = 130_000  # draws times nodes times subjects
PLACEMENT_STEPS = 4
EFFECT_NODES = 21


def integrands(
    reduced: Reduced, population: Population, nodes: int, with_outcome: bool = True, dtype: torch.dtype = torch.float64
) -> Iterator[tuple[slice, Integrand]]:
    """Each chunk's subjects, and their integrand at every draw."""
    structure = reduced.structure
    form = structure.form if with_outcome else structure.form._replace(family=None)
    coefficients = structure.coefficients(population)
    size = max(8, CHUNK_ENTRIES // (nodes * len(population.mean)))
    for start in range(0, len(reduced.subjects.visits), size):
        chunk = slice(start, start + size)
        yield (
            chunk,
            Integrand(form, coefficients, map_tensors(lambda each: each.to(dtype), reduced.subjects.select(chunk))),
        )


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
    for chunk, integrand in integrands(reduced, population, max(nodes, count), with_outcome, dtype):
        deviations = draw_deviations(integrand, rule, count, torch.Generator().manual_seed(0))
        yield chunk, centre[:, None, None] + deviations.double() @ maps.effect_basis.T
