"""Learn each subject's Gaussian site, by regressing the likelihood's gradient on weighted points.

Where the weights are even this matches the posterior's moments, as expectation propagation does. Where they are not,
it leans on the points' own normal, which makes it a variational Newton step. No subject's site depends on another's.
"""

import math

import torch
from torch import Tensor

from jvtorch.integrals.points.integrand import PointIntegrand, Sites
from jvtorch.integrals.points.lattice import lattice, scores
from jvtorch.integrals.points.markers import MarkerIntegrand
from jvtorch.integrals.points.model import PointCoefficients, PointsKind
from jvtorch.integrals.points.subjects import PointSubjects

POINTS_PER_EFFECT = 20
MOST_ROUNDS, FREE_ROUNDS = 20, 5
MOST_RESHAPING = 0.4  # in a later round, or one point on a steep wall could leave a site far too narrow
SETTLED, LONGEST_STEP = 0.15, 3.0  # in the points' own SDs
DAMPING = 0.8
SALT = -(2**32)  # no estimate may use the points that its site was fitted to, or it would be biased
LEAST_SD = 0.05  # sites learned under a narrower population would say nothing of a wider one


@torch.no_grad()
def learn_sites(
    kind: PointsKind, coefficients: PointCoefficients, subjects: PointSubjects, dtype: torch.dtype, start: Sites | None
) -> Sites:
    """For a chunk of subjects, at a population with a batch of one."""
    size, factor, device = kind.size, coefficients.factor, coefficients.factor.device
    if size == 0:
        return Sites(*(factor.new_zeros(*[0] * axes, len(subjects.visits), dtype=dtype) for axes in (2, 1)))
    identity = torch.eye(factor.shape[1], dtype=factor.dtype, device=device)
    coefficients = coefficients._replace(factor=torch.linalg.cholesky(factor @ factor.mT + LEAST_SD**2 * identity))
    integrand = PointIntegrand(kind, coefficients, subjects.ready(size, dtype, device, SALT))
    count = len(subjects.keys)
    root, away = _by_subject(integrand.factor, count), _by_subject(integrand.origin(), count)
    # The points' precision and mean, for x.
    if start is None:
        precision, mean = _guess(integrand, root)
    else:
        own, pull = start.precision.permute(2, 0, 1).double(), start.pull.T[..., None].double()
        precision = identity + root.mT @ own @ root
        mean = torch.linalg.solve(precision, root.mT @ (pull + own @ away))
    moving = torch.arange(count, device=device)
    for done in range(MOST_ROUNDS):
        most = math.inf if done < FREE_ROUNDS else MOST_RESHAPING
        precision[moving], mean[moving], change = _improve(integrand, precision[moving], mean[moving], most)
        if (change <= SETTLED).all():
            break
        if (change <= SETTLED).any():
            moving = moving[change > SETTLED]
            left = subjects.select(moving.cpu())
            integrand = PointIntegrand(kind, coefficients, left.ready(size, dtype, device, SALT))

    inverse = torch.linalg.solve_triangular(root, identity, upper=False)
    own = inverse.mT @ (precision - identity) @ inverse
    pull = inverse.mT @ precision @ mean - own @ away
    return Sites(own.permute(1, 2, 0).to(dtype).contiguous(), pull[..., 0].T.to(dtype).contiguous())


def _by_subject(matrix: Tensor, count: int) -> Tensor:
    return matrix[0].permute(2, 0, 1).expand(count, -1, -1).double()


def _guess(integrand: PointIntegrand, root: Tensor) -> tuple[Tensor, Tensor]:
    """As if the markers were plainly normal: least squares for b, and the log of their mean square for u."""
    own, pull, identity = torch.zeros_like(root), torch.zeros_like(root[..., :1]), torch.eye(root.shape[1]).to(root)
    shift = _by_subject(integrand.shift, len(root)) if isinstance(integrand.shift, Tensor) else 0 * pull
    effects = None
    for _ in range(3):
        for marker in integrand.markers:
            _guess_marker(marker, shift, effects, own, pull)
        precision = identity + root.mT @ own @ root
        mean = torch.linalg.solve(precision, root.mT @ pull)
        effects = root @ mean
    return precision, mean


def _guess_marker(marker: MarkerIntegrand, shift: Tensor, effects: Tensor | None, own: Tensor, pull: Tensor) -> None:
    """Write one marker's part of a site about `shift`, given the last guess at the effects."""
    layout, rows, visits = marker.kind.layout, marker.rows, marker.subjects.visits.double()
    b = torch.tensor(marker.kind.places[layout.coefficients], dtype=torch.long, device=own.device)
    design = (rows.random if marker.widening is None else rows.random * marker.widening[0]) * rows.mask.sqrt()
    design = design.permute(2, 1, 0).double()
    residual = (marker.residual[0, 0] * rows.mask.sqrt()).T[..., None].double() - design @ shift[:, b]
    log_variance = usual = ((marker.log_variance[0, 0] * rows.mask).sum(0) / visits.clamp(min=1)).double()
    if layout.random_variance and effects is not None:
        u, freedom = marker.kind.places[layout.log_variance], (visits - layout.terms).relu()
        squares = (residual - design @ effects[:, b]).square().sum((1, 2)) + usual.exp()
        log_variance = (squares / (freedom + 1)).log()
        own[:, u, u], pull[:, u, 0] = freedom / 2, freedom / 2 * (log_variance - usual - shift[:, u, 0])
    weighed = design.mT / log_variance.exp()[:, None, None]
    own[:, b[:, None], b], pull[:, b] = weighed @ design, weighed @ residual


def _improve(integrand: PointIntegrand, precision: Tensor, mean: Tensor, most: float) -> tuple[Tensor, Tensor, Tensor]:
    """One damped round: the new precision (subjects, d, d) and mean (subjects, d, 1), and how far each has moved."""
    size = precision.shape[1]
    identity, count = (
        torch.eye(size, dtype=mean.dtype, device=mean.device),
        2 ** (POINTS_PER_EFFECT * size).bit_length(),
    )
    standard, log_volume = scores(lattice(count, size).to(integrand.factor), integrand.subjects.shifts)
    z, log_volume = torch.cat(standard).permute(2, 0, 1).double(), log_volume[0].T  # (subjects, d, points)
    lower = torch.linalg.cholesky(precision)
    scale = torch.linalg.solve_triangular(lower.mT, identity, upper=True)
    x = mean + scale @ z
    with torch.enable_grad():
        leaves = x.permute(1, 2, 0).to(integrand.dtype).contiguous().requires_grad_()
        effects = integrand.effects(leaves[None])
        log_data = integrand.log_marker(effects) + integrand.log_outcome(effects)[0]
        gradient = torch.autograd.grad(log_data.sum(), leaves)[0].permute(2, 0, 1).double().nan_to_num(0, 0, 0)
    log_data = log_data[0].T.nan_to_num(-1e30, -1e30, -1e30)
    weights, normal = (
        (log_volume + log_data - x.square().sum(1) / 2).softmax(1),
        (log_volume - z.square().sum(1) / 2).softmax(1),
    )
    trust = (4 / (count * weights.square().sum(1, keepdim=True)) - 0.3).clamp(0, 0.98)
    weights = normal.lerp(weights, trust)[:, None]

    centre, slope = (weights * z).sum(2, keepdim=True), (weights * gradient).sum(2, keepdim=True)
    weighed = (weights * (z - centre)).mT
    curvature = -torch.linalg.solve((z - centre) @ weighed, (scale.mT @ gradient @ weighed).mT)
    values, vectors = torch.linalg.eigh(lower @ (curvature + curvature.mT) / 2 @ lower.mT)
    target = identity + (vectors * values.relu()[:, None]) @ vectors.mT
    reshaping = (scale.mT @ target @ scale - identity).abs().amax((1, 2), keepdim=True)
    damping = (most / reshaping).clamp(max=DAMPING)
    improved, at = precision.lerp(target, damping), mean + scale @ centre
    step = damping * (at + torch.linalg.solve(improved, slope - at) - mean)
    length = (lower.mT @ step).norm(dim=1, keepdim=True)
    return improved, mean + step * (LONGEST_STEP / length).clamp(max=1), length.maximum(damping * reshaping).flatten()
