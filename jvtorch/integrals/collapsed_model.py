"""All that the likelihood needs besides the subjects: the kind of integrand, and the parameters arranged for it."""

from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.effects.layout import EffectLayout
from jvtorch.effects.traits import Traits
from jvtorch.joint.parameters import JointParameters
from jvtorch.markers.series import PaddedRows, Rows, Triangles, Weights
from jvtorch.outcomes.base import Likelihood
from jvtorch.outcomes.predictor import Curves
from jvtorch.parameters.blocks import Population
from jvtorch.parameters.normal_rules import Points, normal_rule
from jvtorch.runtime.tensors import map_tensors

type OutcomeWeights = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class CurvedAxes(NamedTuple):
    """The directions of b that need nodes of their own, in working units."""

    directions: Tensor  # (names, q): gives the deviation of each of `Curves.bent`
    axes: Tensor  # (d, q): orthonormal
    rule: Points  # in d dimensions


class IntegrandKind(NamedTuple):
    """What the integrand is like. Models of one kind share a compiled kernel."""

    layout: EffectLayout
    log_squared_unit: Tensor  # (): of the marker
    likelihood: type[Likelihood] | None = None  # None integrates the marker alone
    curves: Curves | None = None
    truncated: bool = False  # whether entry may be delayed
    inner: Points | None = None  # nodes in g
    curved: CurvedAxes | None = None

    @property
    def points(self) -> int:
        """How many points each node in u spreads into."""
        return (len(self.inner.points) if self.inner else 1) * (len(self.curved.rule.points) if self.curved else 1)

    def evaluations(self, nodes: int) -> int:
        """How many points each subject has, under a rule in u with so many nodes."""
        return self.points * (nodes if self.layout.random_variance else 1)

    def without_outcome(self) -> IntegrandKind:
        """The marker's kind."""
        return IntegrandKind(self.layout, self.log_squared_unit)


class Subjects(NamedTuple):
    """What the integral needs of each subject."""

    series: Triangles | Rows | PaddedRows | None  # None for subjects without visits
    visits: Tensor  # (subjects,)
    floor: Tensor  # (subjects,): the least residual sum of squares believed
    outcome: Tensor  # (rows, subjects): see `Family.observe`; harmless where unknown
    has_outcome: Tensor  # (subjects,): 1 or 0
    covariates: Tensor  # (k, subjects): ones, then the outcome's observed covariates, standardised
    traits: Traits

    def select(self, index: Tensor | slice) -> Subjects:
        """Some of the subjects, contiguous in memory."""
        assert isinstance(self.series, Triangles | Rows)
        fields = (field[..., index].contiguous() for field in self[1:-1])
        return Subjects._make([self.series.select(index), *fields, self.traits.select(index)])

    def compact(self) -> Subjects:
        """Without the rows of subjects that were not selected."""
        return self._replace(series=self.series.compact()) if isinstance(self.series, Rows) else self

    def ready(self, dtype: torch.dtype = torch.float64, device: torch.device | None = None) -> Subjects:
        """These subjects as `Integrand` takes them."""
        padded = self._replace(series=self.series.padded()) if isinstance(self.series, Rows) else self
        return map_tensors(lambda each: each.to(device, dtype if each.is_floating_point() else None), padded)

    def padding(self) -> int:
        """Roughly how many nodes' worth of work a subject's rows add to each evaluation."""
        return int(self.visits.max()) if isinstance(self.series, Rows | PaddedRows) else 0


class Coefficients(NamedTuple):
    """The population's parameters as they act on `Subjects`, in float64 and working units."""

    log_variance: Tensor  # (chains,)
    covariance: Tensor  # (chains, q + 1, q + 1)
    weights: Weights
    outcome: Tensor | None  # (chains, rows, k): see `Predictor.weights`
    ancillary: Tensor | None  # (chains, a)
    bent: Tensor | None  # (chains, names): the population mean of each of `Curves.bent`
    shift: Tensor | None  # (chains, q + 1, k): see `Shifts.slopes`


class CollapsedModel(NamedTuple):
    """A model as the collapsed integral takes it."""

    joint: JointParameters
    within_basis: Tensor | None  # (p, r), where the visits are `Triangles`

    def kind(self, fineness: int = 11) -> IntegrandKind:
        """The integrand's kind, with rules in g and in b that are about as exact as so many nodes in u."""
        joint, layout, predictor = self.joint, self.joint.layout, self.joint.outcome.predictor
        layout = EffectLayout(
            layout.terms, layout.random_variance, "all" if layout.correlated == layout.size > 1 else "none"
        )
        marker = IntegrandKind(layout, joint.marker.log_squared_unit)
        if predictor is None:
            return marker
        family, basis, read = joint.outcome.family, joint.linear_basis, predictor.directions
        directions = read @ basis
        if family.predictors > 1:
            read = torch.cat([read, predictor.loadings[:, 1:]])
        spanned = torch.cat([read @ basis, basis[list(joint.average.own_random)] * read[:, layout.terms].any()])
        curved = None
        if len(spanned := spanned[spanned.any(1)].cpu()):
            _, singular, axes = torch.linalg.svd(spanned / spanned.norm(dim=1, keepdim=True), full_matrices=False)
            axes = axes[singular > 1e-10]
            curved = CurvedAxes(directions, axes, normal_rule(len(axes), fineness + 4 * (len(axes) == 1)))
        inner = normal_rule(1, fineness) if family.likelihood.adaptive and any(predictor.curves.has_slopes) else None
        return IntegrandKind(*marker[:2], family.likelihood, predictor.curves, family.truncated, inner, curved)

    def coefficients(self, population: Population) -> Coefficients:
        """Arrange a batch of population parameters for the integrand."""
        joint, reached = self.joint, population.reached
        weights = Weights(
            reached,
            None if self.within_basis is None else torch.cat([reached[:, :-1] @ self.within_basis, reached[:, -1:]], 1),
            population.log_variance[:, 1:] if population.log_variance.shape[1] > 1 else None,
            joint.residuals.working(population.residual),
        )
        shift, outcome, bent, ancillary = outcome_weights(joint, population)
        log_variance = population.log_variance[:, 0]
        return Coefficients(log_variance, population.covariance, weights, outcome, ancillary, bent, shift)


def outcome_weights(joint: JointParameters, population: Population) -> OutcomeWeights:
    """The `shift`, `outcome`, `bent` and `ancillary` of `Coefficients`."""
    outcome = bent = None
    if predictor := joint.outcome.predictor:
        centre = joint.marker.mean(population.mean) @ joint.linear_twins.T
        outcome = predictor.weights(population.outcome @ joint.outcome.basis.T, centre, joint.linear_basis)
        bent = centre @ predictor.directions.T if predictor.curves.bent else None
    shift = joint.marker.shifts.slopes(population.shift) if joint.marker.shifts.pairs else None
    return shift, outcome, bent, population.ancillary if joint.outcome.family.ancillaries else None
