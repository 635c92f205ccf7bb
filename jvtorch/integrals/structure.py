"""All that the likelihood needs besides the subjects: the model's form, and the parameters arranged for it."""

from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.joint.parametrisation import Parametrisation, Population
from jvtorch.markers.series import Weights
from jvtorch.outcomes.base import Likelihood, Points
from jvtorch.outcomes.predictor import Curves, Predictor
from jvtorch.parameters.normal_rules import normal_rule


class Bends(NamedTuple):
    """The directions of b that need nodes of their own, in working units."""

    directions: Tensor  # (names, q): gives the deviation of each of `Curves.bent`
    axes: Tensor  # (d, q): orthonormal
    rule: Points  # in d dimensions


class Form(NamedTuple):
    """What the integrand is like. Models of one form and one q share a compiled kernel."""

    coupled: bool  # whether u is correlated with b
    random_variance: bool
    log_variance_origin: Tensor  # ()
    likelihood: type[Likelihood] | None = None  # None integrates the marker alone
    curves: Curves | None = None
    truncated: bool = False  # whether entry may be delayed
    inner: Points | None = None  # nodes in g
    bends: Bends | None = None

    @property
    def points(self) -> int:
        """How many points each node in u spreads into."""
        return (len(self.inner.points) if self.inner else 1) * (len(self.bends.rule.points) if self.bends else 1)

    def evaluations(self, nodes: int) -> int:
        """How many points each subject has, under a rule in u with so many nodes."""
        return self.points * (nodes if self.random_variance else 1)

    def without_outcome(self) -> Form:
        """The marker's form."""
        return Form(*self[:3])


class Coefficients(NamedTuple):
    """The population's parameters as they act on `Subjects`, in float64 and working units."""

    log_variance: Tensor  # (chains,)
    covariance: Tensor  # (chains, q + 1, q + 1)
    weights: Weights
    outcome: Tensor | None  # (chains, rows, k): see `Predictor.weights`
    ancillary: Tensor | None  # (chains, a)
    bent: Tensor | None  # (chains, names): the population mean of each of `Curves.bent`
    shift: Tensor | None  # (chains, q + 1, k): see `Shifts.slopes`


class Structure(NamedTuple):
    """A model's maps and designs."""

    parametrisation: Parametrisation
    within_basis: Tensor | None  # (p, r), where the visits are `Triangles`
    predictor: Predictor | None
    fineness: int = 11  # the rules in g and in b are about as exact as so many nodes in u

    def form(self, fineness: int | None = None) -> Form:
        """The integrand's form."""
        maps, predictor, nodes = self.parametrisation, self.predictor, fineness or self.fineness
        coupled = maps.correlated == maps.effects > 1
        marker = Form(coupled, maps.random_variance, maps.log_variance_origin)
        if predictor is None:
            return marker
        family, basis, read = maps.family, maps.latent_basis[:-1, :-1], predictor.directions
        directions = read @ basis
        if family.predictors > 1:
            read = torch.cat([read, predictor.loadings[:, 1:]])
        spanned = torch.cat([read @ basis, basis[list(maps.own_random)] * read[:, -1].any()])
        bends = None
        if len(spanned := spanned[spanned.any(1)].cpu()):
            _, singular, axes = torch.linalg.svd(spanned / spanned.norm(dim=1, keepdim=True), full_matrices=False)
            axes = axes[singular > 1e-10]
            bends = Bends(directions, axes, normal_rule(len(axes), nodes + 4 * (len(axes) == 1)))
        inner = normal_rule(1, nodes) if family.likelihood.adaptive and any(predictor.curves.has_slopes) else None
        return Form(*marker[:3], family.likelihood, predictor.curves, family.truncated, inner, bends)

    def coefficients(self, population: Population) -> Coefficients:
        """Arrange a batch of population parameters for the integrand."""
        maps, reached = self.parametrisation, population.reached
        weights = Weights(
            reached,
            None if self.within_basis is None else torch.cat([reached[:, :-1] @ self.within_basis, reached[:, -1:]], 1),
            population.log_variance[:, 1:] if len(maps.variance_basis) > 1 else None,
            maps.residuals.working(population.residual),
        )
        outcome = bent = None
        if self.predictor:
            centre = maps.user_mean(population) @ maps.latent_twins.T
            effects = population.outcome @ maps.outcome_basis.T
            outcome = self.predictor.weights(effects, centre, maps.latent_basis[:-1, :-1])
            bent = centre @ self.predictor.directions.T if self.predictor.curves.bent else None
        ancillary = population.ancillary if maps.family.ancillaries else None
        shift = maps.shifts.slopes(population.shift) if maps.shifts.pairs else None
        log_variance = population.log_variance[:, 0]
        return Coefficients(log_variance, population.covariance, weights, outcome, ancillary, bent, shift)
