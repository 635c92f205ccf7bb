"""Draw each subject's own effects, given its data and the population's parameters."""

import torch
from torch import Tensor

from jvtorch.density.algebra import dot
from jvtorch.density.families import FAMILIES
from jvtorch.density.integral import Integrand
from jvtorch.density.quadrature import Rule


@torch.no_grad()
def draw_deviations(
    integrand: Integrand, rule: Rule, count: int, generator: torch.Generator, shared: bool = True
) -> Tensor:
    """Draws of (b, u) less their population mean, in working units: (chains, count, subjects, q + 1).

    They are conditional on the marker, and on the outcome too if the integrand has a family. If `shared`, all
    subjects use the same stratified random numbers, so that a subject's draws do not depend on who else is in
    the batch; sums over subjects need independent ones instead.
    """
    chains, q = len(integrand.mu), len(integrand.gram)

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

    # Matheron's rule: draw from the prior, then correct by what the draw gets wrong about the data.
    root = torch.linalg.cholesky(integrand.conditional[..., 0, 0].permute(2, 0, 1).double()).to(integrand.dtype)
    prior = torch.einsum("cij,jckn->ickn", root, torch.special.ndtri(noise(q)))
    imagined = (integrand.subjects.random[:, :, None, None] * prior).sum(1)
    imagined = imagined + node.variance.sqrt() * torch.special.ndtri(noise(q))
    misfit = [own - other for own, other in zip(node.swept, node.system.sweep(imagined.unbind()), strict=True)]
    deviation = prior + _gain(integrand, node.system.solve(misfit))

    if integrand.form.family is not None:
        offset, slopes = integrand.predictor_line(node)
        if slopes is not None:
            mean, variance = integrand.predictor_moments(node)
            drawn = FAMILIES[integrand.form.family].draw_predictor(integrand.subjects.outcome, mean, variance, noise(3))
            pushed = node.system.solve(node.system.sweep((integrand.spread * slopes).sum(1).unbind()))
            towards = (integrand.conditional * slopes).sum(1) - _gain(integrand, pushed)  # Cov(b, g | y, u)
            shortfall = drawn - offset - (slopes * deviation).sum(0)
            deviation = deviation + towards * integrand.subjects.has_outcome * shortfall / variance.clamp(min=1e-6)
    return torch.stack([*(deviation + integrand.kappa * node.deviation), node.deviation], -1)


def _gain(integrand: Integrand, solved: list[Tensor]) -> Tensor:
    """S R' times a vector."""
    return torch.stack([dot(column.unbind(), solved) for column in integrand.spread.unbind(1)])
