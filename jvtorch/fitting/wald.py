"""Standard errors and Wald intervals at a likelihood's maximum, and the estimates that lie on a boundary."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from jvtorch.density.posterior import Density
from jvtorch.inference.target import Gaussian
from jvtorch.joint.composite import Joint
from jvtorch.parameters.blocks import CORRELATION, Fields, Parameter, Population
from jvtorch.parameters.normal_rules import sobol_normals
from jvtorch.parameters.priors import group_of
from jvtorch.runtime.tensors import map_tensors

NORMAL_QUANTILE = 1.959964
BOUNDARY_LOSS = 1e-3  # an estimate is on the boundary if going there costs less log likelihood than this
FLAT_CURVATURE = 0.01  # in working units, where it means a standard error of 10
HUGE_OUTCOME = 10.0  # the root mean square of the linear predictor


@dataclass(frozen=True)
class Maximum:
    """Maximum likelihood estimates in the user's units."""

    table: Tensor  # (parameters, 4): the estimate, its standard error and its interval
    inside: Tensor  # (parameters,): the estimate, with any that lie on a boundary moved a hair inside
    log_likelihood: float
    boundary: list[str]
    undetermined: list[str]  # the likelihood is flat in these, or rises without end


def describe_maximum(
    target: Density, found: Gaussian, parameters: list[Parameter], draws: int
) -> tuple[Maximum, Tensor]:
    """The estimates, and draws (draws, parameters) from their sampling distribution, for all that follows a fit."""
    joint, (names, supports, _) = map_tensors(Tensor.cpu, target.joint), zip(*parameters, strict=True)
    links = [(support.link, support.unlink) for support in supports]
    position, scale = map_tensors(Tensor.cpu, found)

    def values(positions: Tensor) -> Tensor:
        return joint.report(joint.constrain(positions)[0])

    def linked(table: Tensor, way: int = 0) -> Tensor:
        return torch.stack([link[way](column) for link, column in zip(links, table.T, strict=True)], 1)

    outward = _outward(joint, position).diag()
    heights = target.value_and_gradient(torch.cat([position[None], position + 3 * outward]).to(target.device))[0].cpu()
    held = outward.any(1) & (heights[1:] > heights[0] - BOUNDARY_LOSS)
    curvatures, directions = torch.linalg.eigh(torch.linalg.inv(scale @ scale.T)[~held][:, ~held])
    root = position.new_zeros(len(position), len(curvatures))
    root[~held] = directions * curvatures.clamp(min=FLAT_CURVATURE).rsqrt()
    flat, root = root[:, curvatures < FLAT_CURVATURE], root[:, curvatures >= FLAT_CURVATURE]

    def spread(function: Callable[[Tensor], Tensor], columns: Tensor) -> Tensor:
        """The delta method."""
        return ((function(position + 1e-4 * columns.T) - function(position - 1e-4 * columns.T)) / 2e-4).norm(dim=0)

    estimate, se = values(position[None]), spread(values, root)
    centre, reach = linked(estimate), NORMAL_QUANTILE * spread(lambda each: linked(values(each)), root)
    at_limit = ((linked(values(position + outward[held])) - centre).abs() > 0.3).any(0)
    at_limit |= centre[0].isinf() | (centre[0].abs() > 15) & torch.tensor([each.high == 1 for each in supports])
    blocks = torch.arange(len(names)).split(joint.sizes)
    for block in blocks:
        at_limit[block] |= held[block] & (len(block) == 1)
    undetermined = ~at_limit & ~(spread(values, flat) <= se)
    for block, is_so in zip(reversed(blocks), reversed(_separated(target, found.centre)), strict=False):
        undetermined[block] |= is_so & torch.tensor([group_of(names[place]) == "outcome" for place in block])
    table = torch.cat([estimate, se[None], linked(torch.cat([centre - reach, centre + reach]), 1)]).T
    table[at_limit | undetermined, 1:] = torch.nan

    boundary = [name for name, is_so in zip(names, at_limit, strict=True) if is_so]
    for block in blocks:
        if held[block].any() and not at_limit[block].any():  # a singular matrix, with no one entry extreme
            boundary += [names[place] for place in block if supports[place] is CORRELATION]
    maximum = Maximum(
        table,
        values(_inside(joint, position[None]))[0],
        float(target.likelihood.exact(target.joint.constrain(found.centre[None])[0])),
        boundary,
        [name for name, is_so in zip(names, undetermined, strict=True) if is_so],
    )
    return maximum, joint.report(_draw(joint, position, root, draws))


def _coefficients(population: Population) -> Fields:
    """Those of each outcome."""
    return {name: each for name, each in population.fields().items() if name.endswith("outcome") and each.shape[1]}


def _separated(target: Density, position: Tensor) -> list[bool]:
    """Whether each outcome's coefficients are huge, and could all be larger still. Curvature can miss that ridge."""
    population = target.joint.constrain(position[None])[0]

    def loss(name: str, values: Tensor) -> float:
        return float(
            target.likelihood(population) - target.likelihood(Population.of(population.fields() | {name: values}))
        )

    return [
        bool(each.norm() >= HUGE_OUTCOME) and loss(name, 3 * each) < NORMAL_QUANTILE**2 / 2
        for name, each in _coefficients(population).items()
    ]


def _draw(joint: Joint, position: Tensor, root: Tensor, count: int) -> Population:
    """Mirrored normal draws, so that a contrast's median is its estimate and its interval is Wald's."""
    noise = sobol_normals(max(count + count % 2, 4 * len(position)), root.shape[1])
    steps = noise[torch.randperm(len(noise), generator=torch.Generator().manual_seed(0))] @ root.T
    at, above, below = (_coefficients(joint.constrain(position + size * steps)[0]) for size in (0, 1e-4, -1e-4))
    # Near zero a spread is better known than its log, whose normal draws would reach absurd sizes.
    drawn = position + steps.where((_outward(joint, 0 * position) == 0) | (steps < 1), 1 + steps.abs().log())
    population = joint.constrain(_inside(joint, drawn))[0]
    return Population.of(population.fields() | {name: at[name] + (above[name] - below[name]) / 2e-4 for name in at})


def _outward(joint: Joint, position: Tensor) -> Tensor:
    return torch.cat([block.outward(free) for block, free in joint.split(position)], -1)


def _inside(joint: Joint, positions: Tensor) -> Tensor:
    return torch.cat([block.inside(free) for block, free in joint.split(positions)], -1)
