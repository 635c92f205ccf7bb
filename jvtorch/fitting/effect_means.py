"""Freeze how the subject effects' means depend on covariates, and give any cohort's `Traits`."""

from itertools import compress

import numpy as np
import torch
from torch import Tensor

from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.effects.covariance import EffectCovariance
from jvtorch.effects.traits import AverageDesigns, Shifts, Traits
from jvtorch.joint.parameters import JointParameters
from jvtorch.joint.scaling import orthonormal_basis

HELD = 1e-7  # a column is spanned by others if they leave less than this share of its length
BLOCK_VISITS = 65_536


def learn_shifts(
    encoding: Encoding,
    cohort: Cohort,
    effects: EffectCovariance,
    fixed_basis: Tensor,
    variance_basis: Tensor,
    unit: Tensor,
) -> Shifts:
    """Skip each pair that the formulas already hold, and make the rest orthonormal, over visits, to what they hold."""
    covariates, layout, zeros = encoding.effect_covariates, effects.layout, unit.new_zeros
    if covariates is None:
        return Shifts((), zeros(0, 0), zeros(0, layout.size, 0), zeros(len(fixed_basis) + len(variance_basis), 0))
    root, size = torch.from_numpy(covariates.root), len(covariates.names)
    used = [encoding.model.shifts_with(covariates.design.terms[term]) for term in covariates.design.owners[1:]]
    if encoding.model.effect_covariates is not None:
        names = list(compress(covariates.names, used))
        orthonormal_basis(root[used].T, list(range(len(names))), names, "effect_covariates")
    columns = torch.from_numpy(covariates.whiten(cohort.effect_covariates.numpy()).scores) @ root.T * torch.tensor(used)
    of_variance = torch.cat([cohort.variance[:, : layout.random_variance], cohort.own_variance], 1)
    of_b, b_basis, b_carry = _free_pairs(cohort.fixed, fixed_basis, cohort.random, 1 / unit, columns, cohort.owner)
    of_u, u_basis, u_carry = _free_pairs(cohort.variance, variance_basis, of_variance, 1.0, columns, cohort.owner)
    places = [*of_b, *(layout.log_variance * size + place for place in of_u)]
    basis, carry = torch.block_diag(b_basis, u_basis), torch.block_diag(b_carry, u_carry)
    if layout.inertia:
        ones = cohort.variance[:, :1]
        free, own_basis, _ = _free_pairs(ones, unit.new_ones(1, 1), ones, 1.0, columns, cohort.owner)
        places += [layout.further["inertia"] * size + place for place in free]
        basis, carry = torch.block_diag(basis, own_basis), torch.nn.functional.pad(carry, (0, len(free)))
    to_working = (effects.basis + (effects.basis == 0).all(1).diag()).inverse()
    owners, terms = (torch.tensor([divmod(place, size) for place in places], dtype=torch.long).view(-1, 2)).T
    loadings = torch.einsum("gf,eg,gk->fek", basis, to_working[:, owners], root[terms])
    return Shifts(tuple(divmod(place, size) for place in places), basis, loadings, carry)


def _free_pairs(
    held: Tensor, held_basis: Tensor, terms: Tensor, scale: Tensor | float, columns: Tensor, owner: Tensor
) -> tuple[list[int], Tensor, Tensor]:
    """Of the products of `terms` (visits, m) and `columns` (subjects, k), those that `held` (visits, p) lacks.

    Returns their places among the m k, the basis that makes them orthonormal to `held @ held_basis` and to each
    other, and that design's coefficients for them.
    """
    p, m = held.shape[1], terms.shape[1]
    triangle = held.new_zeros(0, p + m + m * columns.shape[1])
    for rows, own, whose in zip(*(each.split(BLOCK_VISITS) for each in (held, terms * scale, owner)), strict=True):
        products = (own[:, :, None] * columns[whose][:, None]).flatten(1)
        block = torch.cat([rows @ held_basis, own, products], 1) / len(owner) ** 0.5
        triangle = torch.linalg.qr(torch.cat([triangle, block]), mode="r").R
    spanned, free = triangle[:, :0], []
    for place, column in enumerate(triangle.T):
        left = column - spanned @ (spanned.T @ column)
        left = left - spanned @ (spanned.T @ left)
        if left.norm() > HELD * column.norm():
            spanned = torch.cat([spanned, (left / left.norm())[:, None]], 1)
            free += [place - p - m] * (place >= p + m)
    kept = torch.linalg.qr(triangle[:, [*range(p), *(p + m + place for place in free)]], mode="r").R
    kept = kept * kept.diagonal().sign()[:, None]
    basis = kept[p:, p:].inverse()
    return free, basis, kept[:p, p:] @ basis


def average_designs(cohort: Cohort) -> AverageDesigns:
    """Those of the average subject."""
    if cohort.average_fixed is None or cohort.average_random is None:
        return AverageDesigns(cohort.fixed.mean(0), cohort.random.mean(0))
    known = cohort.average_fixed.isfinite().all(1)
    fixed, random = cohort.average_fixed[known], cohort.average_random[known]
    differs = (random - random[0]).abs().amax(0) > 1e-10 * cohort.random.abs().amax(0)
    return AverageDesigns(fixed.mean(0), random.mean(0), tuple(differs.nonzero()[:, 0].tolist()))


def subject_traits(encoding: Encoding, cohort: Cohort, joint: JointParameters) -> Traits:
    """A cohort's traits in working units. Where a subject's level is unknown, its own part is left at zero."""
    traits = Traits()
    if encoding.effect_covariates is not None and joint.marker.shifts.pairs:
        whitened = encoding.effect_covariates.whiten(cohort.effect_covariates.numpy())
        traits = traits._replace(scores=torch.from_numpy(whitened.scores).T)
        if whitened.covariances.any():
            # However many patterns there are, k (k + 1) / 2 matrices span their covariances.
            flat = whitened.covariances.reshape(len(whitened.covariances), -1)
            _, singular, doubts = np.linalg.svd(flat, full_matrices=False)
            doubts = doubts[singular > 1e-12 * singular[0]]
            traits = traits._replace(
                doubt=torch.from_numpy(doubts @ flat.T)[:, whitened.patterns],
                doubts=torch.from_numpy(doubts).unflatten(1, whitened.covariances.shape[1:]),
            )
    if cohort.average_fixed is not None and cohort.average_random is not None:
        random = (cohort.average_random - joint.average.random).nan_to_num(0)
        fixed = (cohort.average_fixed - joint.average.fixed).nan_to_num(0)
        traits = traits._replace(
            level_fixed=torch.cat([-fixed @ joint.marker.mean.basis, fixed @ joint.marker.mean.origin[:, None]], 1).T,
            level_random=(random @ joint.effects.coefficient_basis).T if joint.average.own_random else None,
        )
    if encoding.between and encoding.average_visit and joint.between:
        average, own = encoding.average_visit, cohort.tables.traits
        random = torch.from_numpy(average.rows(encoding.random, own) * np.reshape(average.weights, (-1, 1, 1)))
        between = torch.from_numpy(average.rows(encoding.between.design, own)[..., 1:] - encoding.between.centre)
        rows = torch.cat([random @ joint.effects.coefficient_basis, between @ joint.between.basis], 2)
        traits = traits._replace(level_visits=rows.nan_to_num(0).mT)
    return traits.select(slice(None))
