"""Working units: orthonormal designs, a standardised marker, and the scales of the outcome's terms."""

import torch
from torch import Tensor

from jvtorch.errors import InputError
from jvtorch.joint.parameters import JointParameters
from jvtorch.outcomes.parameters import Recentring
from jvtorch.outcomes.predictor import Predictor
from jvtorch.parameters.normal_rules import sobol_normals

COLLINEAR = 1e-11
BENT_POINTS = 64


def orthonormal_basis(
    design: Tensor, order: list[int], names: list[str], role: str, least: float = COLLINEAR
) -> Tensor:
    """B (k, k) such that the columns of `design` (rows, k) @ B are orthonormal, Gram-Schmidt fashion in `order`.

    Collinear columns are an error that names them.
    """
    ordered = design[:, order]
    triangle = torch.linalg.qr(
        torch.nn.functional.pad(ordered, (0, 0, 0, max(0, len(order) - len(design)))), mode="r"
    ).R
    sizes = ordered.norm(dim=0)
    for index in (triangle.diagonal().abs() <= least * sizes).nonzero()[:1, 0].tolist():
        weights = torch.linalg.solve_triangular(triangle[:index, :index], triangle[:index, index, None], upper=True)[
            :, 0
        ]
        partners = [
            names[order[other]] for other in range(index) if abs(weights[other]) * sizes[other] > 1e-6 * sizes[index]
        ]
        relation = f"is a combination of {', '.join(partners)}" if partners else "is zero in every row"
        raise InputError(
            f"The terms of `{role}` are collinear in the data used: {names[order[index]]} {relation}. Drop one."
        )
    identity = torch.eye(len(order), dtype=design.dtype)
    basis = torch.zeros_like(identity)
    index = torch.tensor(order, dtype=torch.long)
    signed = triangle * triangle.diagonal().sign()[:, None]
    basis[index[:, None], index] = torch.linalg.solve_triangular(signed, identity, upper=True)
    return basis


def population_design(predictor: Predictor, centre: Tensor, factor: Tensor, covariates: Tensor) -> Tensor:
    """A few rows whose Gram matrix is the second moment of the outcome's design over the population.

    The latents are Normal(`centre`, `factor` `factor`'), independent of `covariates` (k, subjects).
    Where the design is linear in b, as it is in the covariates, a handful of points in those is exact.
    """
    size = factor.shape[1]
    scores = torch.linspace(-4, 4, 41, dtype=centre.dtype)
    direction = torch.nn.functional.normalize(factor[predictor.layout.log_variance], dim=0)
    along = factor @ direction
    corners = torch.eye(size, dtype=centre.dtype) * size**0.5
    is_curved = predictor.curves.bent or predictor.layout.further
    points = sobol_normals(BENT_POINTS, size) if is_curved else torch.cat([corners, -corners])
    effects = centre + scores[:, None, None, None] * along + (points @ (factor - along.outer(direction)).T)[:, None]
    rows = torch.linalg.qr(covariates.T / covariates.shape[1] ** 0.5, mode="r").R
    weights = (-0.5 * scores**2).softmax(0) / len(points)
    design = predictor.design(effects, rows)
    return (design * weights.sqrt()[:, None, None, None]).flatten(0, 2)


def recentring(
    joint: JointParameters, predictor: Predictor, basis: Tensor, centre: Tensor, factor: Tensor, covariates: Tensor
) -> Recentring | None:
    """Express what a step in each b and in level changes in the `population_design` by its terms without them."""
    is_plain, linear = ~predictor.has_coefficients, [*joint.layout.linear.values()]
    if is_plain.all() or not is_plain.any():
        return None
    steps, moments = factor.norm(dim=1), population_design(predictor, centre, factor, covariates)
    changes = torch.stack(
        [population_design(predictor, centre + step, factor, covariates) - moments for step in steps.diag()[linear]]
    )
    orthonormal, triangle = torch.linalg.qr(moments[:, is_plain])
    shear = changes.new_zeros(len(linear), len(is_plain), len(is_plain))
    shear[:, is_plain] = torch.linalg.solve_triangular(triangle, orthonormal.T @ changes, upper=True)
    shear *= shear.abs() * moments.norm(dim=0)[:, None] > 1e-7 * changes.norm(dim=1)[:, None]  # rounding error
    shear = torch.stack([torch.block_diag(*[each] * (len(basis) // len(is_plain))) for each in shear])
    working = torch.linalg.solve(basis, shear / steps[linear, None, None] @ basis)
    weights, offset = (joint.linear_twins @ each for each in joint.marker.mean)
    changed = tuple(shear.any(2).any(0).nonzero()[:, 0].tolist())
    return Recentring(weights.T, offset - centre[linear], working.permute(2, 0, 1).flatten(1), changed)
