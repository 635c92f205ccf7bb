"""Draw each subject's own effects, given its data and the population's parameters."""

from collections.abc import Callable

import torch
from torch import Tensor

from jvtorch.integrals.integrand import Integrand, Node
from jvtorch.integrals.quadrature import Rule
from jvtorch.outcomes.base import choose
from jvtorch.parameters.algebra import dot

CANDIDATES = 32  # per bent axis, of which the outcome picks one


@torch.no_grad()
def draw_deviations(
    integrand: Integrand, rule: Rule, count: int, generator: torch.Generator, shared: bool = True
) -> Tensor:
    """Draws of (b, u) less their population mean, in working units: (chains, count, subjects, q + 1).

    They are conditional on the marker, and on the outcome too if the integrand has a likelihood. If `shared`, all
    subjects use the same stratified random numbers, so that a subject's draws do not depend on who else is in
    the batch; sums over subjects need independent ones instead.
    """
    chains, q = len(integrand.mu), len(integrand.kappa)

    def noise(*shape: int) -> Tensor:
        size = (*shape, chains, count, 1 if shared else len(integrand.subjects.visits))
        uniforms = torch.rand(size, generator=generator, dtype=integrand.dtype)
        if shared:
            uniforms = (uniforms + torch.rand(size, generator=generator, dtype=integrand.dtype).argsort(-2)) / count
        return uniforms.clamp(1e-7, 1 - 1e-7)

    nodes, log_weights = rule.place(integrand)
    cumulative = (integrand.log_joint(nodes) + log_weights).softmax(1).cumsum(1)
    levels = noise().expand(-1, -1, nodes.shape[2])
    cell = torch.searchsorted(cumulative.mT.contiguous(), levels.mT.contiguous()).mT.clamp(max=nodes.shape[1] - 1)
    node = integrand.node(nodes.gather(1, cell))
    if q == 0:
        return _shifted(integrand, [node.deviation])

    # Matheron's rule: draw from the prior, then correct by what the draw gets wrong about the data.
    root = torch.linalg.cholesky(integrand.conditional.movedim((0, 1), (-2, -1)).double()).movedim((-2, -1), (0, 1))
    prior = (root.to(integrand.dtype) * torch.special.ndtri(noise(q))).sum(1)
    imagined = (integrand.marker.random * prior).sum(1) + node.variance.sqrt() * torch.special.ndtri(noise(q))
    misfit = [own - other for own, other in zip(node.swept, node.system.sweep(imagined.unbind()), strict=True)]
    deviation = prior + dot(integrand.spread, node.system.solve(misfit)) + integrand.kappa * node.deviation
    if integrand.likelihood is not None:
        moved = _given_outcome(integrand, node, deviation[:, None], noise)[:, 0]
        deviation = moved.where(integrand.subjects.has_outcome > 0, deviation)
    return _shifted(integrand, [*deviation, node.deviation])


def _shifted(integrand: Integrand, deviations: list[Tensor]) -> Tensor:
    stacked = torch.stack(deviations, -1)
    return stacked if integrand.shift is None else stacked + integrand.shift.movedim(0, -1)


def _given_outcome(integrand: Integrand, node: Node, deviation: Tensor, noise: Callable[..., Tensor]) -> Tensor:
    """Correct draws (q, 1, chains, count, subjects) in the same way: along each bent axis, and then along g."""
    assert integrand.likelihood is not None
    conditional, curved = integrand.given_marker(node), integrand.kind.curved
    if curved is not None:
        axes = curved.axes.to(integrand.dtype)[..., None, None, None, None]
        grid = torch.quasirandom.SobolEngine(len(axes)).draw(CANDIDATES * 2 ** min(3, len(axes) - 1))
        shifted = (grid.T.to(integrand.dtype)[..., None, None, None] + noise(len(axes), 1)) % 1
        scores = torch.special.ndtri(shifted.clamp(1e-7, 1 - 1e-7))
        weights = integrand.moments_at(node, integrand.bend(node, scores)).log_expected(integrand.likelihood)
        chosen = choose(weights, noise())
        for axis, candidates in zip(axes, scores, strict=True):
            fixed = conditional.fix(axis, candidates.expand_as(weights).gather(0, chosen))
            deviation, conditional = conditional.move(deviation, axis, (axis * fixed.mean).sum(0)), fixed
    lines = integrand.predictor_line(node, conditional)
    offset, slopes = lines[0]
    if slopes is None or len(lines) > 1:
        return deviation
    mean, variance = offset + (slopes * conditional.mean).sum(0), conditional.along(slopes)[1].relu()
    drawn = integrand.likelihood.draw_predictor(mean, variance, noise(3, 1))
    return conditional.move(deviation, slopes, drawn - offset)


def chi_square_tail(integrand: Integrand, deviations: Tensor) -> Tensor:
    """P(a replicate's discrepancy exceeds the data's) at `draw_deviations` (draws, subjects, q + 1)."""
    own, layout = deviations.permute(2, 0, 1)[:, :, None], integrand.kind.layout
    own = own if integrand.shift is None else own - integrand.shift
    misfits = [
        residual - dot(row.unbind(), own[layout.coefficients].unbind())
        for residual, row in zip(integrand.residual, integrand.marker.random, strict=True)
    ]
    discrepancy = (integrand.squares + dot(misfits, misfits)) * (-integrand.mu - own[layout.log_variance]).exp()
    return torch.special.gammaincc(integrand.subjects.visits.clamp(min=1) / 2, discrepancy[:, 0] / 2)
