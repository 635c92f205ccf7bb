"""Standard errors and Wald intervals at a likelihood's maximum, and the estimates that lie on a boundary."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from jvtorch.density.posterior import Posterior
from jvtorch.inference.target import Gaussian
from jvtorch.joint.parametrisation import Parametrisation, Population
from jvtorch.joint.prior_choices import group_of
from jvtorch.parameters.normal_rules import sobol_normals
from jvtorch.runtime.tensors import map_tensors

NORMAL_QUANTILE = 1.959964
BOUNDARY_LOSS = 1e-3  # an estimate is on the boundary if going there costs less log likelihood than this
FLAT_CURVATURE = 0.01  # in working units, where it means a standard error of 10
HUGE_OUTCOME = 10.0  # the root mean square of the linear predictor
LEAST_LOG, MOST_ATANH = -6.0, 5.0  # draws stay this far inside, so that their covariance can be factored

type Link = tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]
LOG: Link = torch.log, torch.exp
ATANH: Link = lambda value: value.clamp(-1 + 1e-16, 1 - 1e-16).atanh(), torch.tanh
LOG_LOG: Link = lambda value: -(-value.clamp(min=1e-300).log()).log(), lambda value: (-(-value).exp()).exp()


@dataclass(frozen=True)
class Maximum:
    """Maximum likelihood estimates in the user's units."""

    table: Tensor  # (parameters, 4): the estimate, its standard error and its interval
    inside: Tensor  # (parameters,): the estimate, with any that lie on a boundary moved a hair inside
    log_likelihood: float
    boundary: list[str]
    undetermined: list[str]  # the likelihood is flat in these, or rises without end


def _link(name: str) -> Link:
    """The scale on which a parameter's Wald interval is symmetric, and the way back."""
    if name == "residual_corr":
        return LOG_LOG
    if group_of(name) in ("random_corr", "residual_corr"):
        return ATANH
    is_positive = group_of(name) in ("random_sd", "outcome_sd", "outcome_dispersion") or name.startswith(
        "baseline[shape"
    )
    return LOG if is_positive else (torch.clone, torch.clone)


def describe_maximum(target: Posterior, found: Gaussian, names: list[str], draws: int) -> tuple[Maximum, Tensor]:
    """The estimates, and draws (draws, parameters) from their sampling distribution, for all that follows a fit."""
    maps, links = map_tensors(Tensor.cpu, target.structure.parametrisation), list(map(_link, names))
    position, scale = map_tensors(Tensor.cpu, found)

    def values(positions: Tensor) -> Tensor:
        return maps.report(maps.constrain(positions)[0])

    def linked(table: Tensor, way: int = 0) -> Tensor:
        return torch.stack([link[way](column) for link, column in zip(links, table.T, strict=True)], 1)

    outward = _outward(maps, position).diag()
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
    at_limit |= centre[0].isinf() | (centre[0].abs() > 15) & torch.tensor([link in (ATANH, LOG_LOG) for link in links])
    blocks = maps.split(held)
    at_limit |= torch.tensor([name == "residual_corr" for name in names]) & blocks.residual.any()
    undetermined = ~at_limit & ~(spread(values, flat) <= se)
    if _is_separated(target, found.centre):
        undetermined |= torch.tensor([group_of(name) == "outcome" for name in names])
    table = torch.cat([estimate, se[None], linked(torch.cat([centre - reach, centre + reach]), 1)]).T
    table[at_limit | undetermined, 1:] = torch.nan

    boundary = [name for name, is_so in zip(names, at_limit, strict=True) if is_so]
    groups = {"random_": blocks.log_sd.any() | blocks.partial.any(), "residual_": blocks.residual.any()}
    for group, is_held in groups.items():
        if is_held and not any(name.startswith(group) for name in boundary):  # singular, with no one entry extreme
            boundary += [name for name in names if name.startswith(f"{group}corr")]
    maximum = Maximum(
        table,
        values(_inside(maps, position[None]))[0],
        float(target.exact_log_likelihood(found.centre[None])),
        boundary,
        [name for name, is_so in zip(names, undetermined, strict=True) if is_so],
    )
    return maximum, maps.report(_draw(maps, position, root, draws))


def _is_separated(target: Posterior, position: Tensor) -> bool:
    """Whether the outcome's coefficients are huge, and could all be larger still. Curvature can miss that ridge."""
    population = target.structure.parametrisation.constrain(position[None])[0]
    if population.outcome.norm() < HUGE_OUTCOME:
        return False
    tripled = population._replace(outcome=3 * population.outcome)
    return bool(target.log_likelihood(population) - target.log_likelihood(tripled) < NORMAL_QUANTILE**2 / 2)


def _outward(maps: Parametrisation, position: Tensor) -> Tensor:
    """The way toward each coordinate's boundary: -1, 1, or 0 where it has none."""
    outward = torch.zeros_like(position)
    way, signs = maps.split(outward), maps.split(position.sign())
    way.log_sd[:], way.ancillary[:], way.partial[:], way.residual[:] = -1, -1, signs.partial, signs.residual
    return outward


def _draw(maps: Parametrisation, position: Tensor, root: Tensor, count: int) -> Population:
    """Mirrored normal draws, so that a contrast's median is its estimate and its interval is Wald's."""
    noise = sobol_normals(max(count + count % 2, 4 * len(position)), root.shape[1])
    steps = noise[torch.randperm(len(noise), generator=torch.Generator().manual_seed(0))] @ root.T
    outcome = [maps.constrain(position + size * steps)[0].outcome for size in (0, 1e-4, -1e-4)]
    # Near zero a spread is better known than its log, whose normal draws would reach absurd sizes.
    drawn = position + steps.where((_outward(maps, 0 * position) == 0) | (steps < 1), 1 + steps.abs().log())
    population = maps.constrain(_inside(maps, drawn))[0]
    return population._replace(outcome=outcome[0] + (outcome[1] - outcome[2]) / 2e-4)


def _inside(maps: Parametrisation, positions: Tensor) -> Tensor:
    positions = positions.clone()
    blocks = maps.split(positions)
    blocks.log_sd.clamp_(min=LEAST_LOG)
    blocks.partial.clamp_(-MOST_ATANH, MOST_ATANH)
    blocks.residual.clamp_(-2 * MOST_ATANH if maps.residuals.kind == "ar1" else -MOST_ATANH, MOST_ATANH)
    return positions
