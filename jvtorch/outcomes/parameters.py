"""The outcome's coefficients with its family's own parameters, and their prior."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from jvtorch.effects.layout import Latent
from jvtorch.errors import InputError
from jvtorch.outcomes.base import Family
from jvtorch.outcomes.expressions import names_in
from jvtorch.outcomes.predictor import Predictor
from jvtorch.parameters.blocks import Affine, Block, BlockPrior, Fields, Labels, Parameter, Population, redraw
from jvtorch.parameters.priors import FLAT_SD, ON_THE_LINE, Choice, StandardT, group_of

OBSERVED_SD, LATENT_SD = 2.5, 1.0
DEFAULT_PRIOR = f"normal(0, {LATENT_SD:g}) per SD of each orthogonalised latent term, else normal(0, {OBSERVED_SD:g})"
EMPTY = torch.zeros(0, 0, dtype=torch.float64, device="cpu")


class Recentring(NamedTuple):
    """Ties the outcome's intercept to the population mean of b and of level, whatever value that takes.

    With an uncentred covariate in the marker formula, b0's mean is a far extrapolation. An outcome intercept
    taken at any fixed b0 would then swing with it, and a prior on that intercept would depend on the origin.
    """

    weights: Tensor  # (p, m): the mean of m of those, less the pilot's, is mean @ weights + offset
    offset: Tensor  # (m,)
    shear: Tensor  # (columns, m columns): what a unit shift in each adds to the coefficients of the terms without b
    changed: tuple[int, ...]  # the user's coefficients that it changes

    def __call__(self, mean: Tensor, outcome: Tensor) -> Tensor:
        """Centred less plain coefficients, (chains, columns). Either kind may be given, since they differ only
        in terms that play no part here."""
        shift = torch.addmm(self.offset, mean, self.weights)
        return (shift[:, None] @ (outcome @ self.shear).unflatten(1, (len(self.offset), -1))).squeeze(1)


@dataclass(frozen=True)
class OutcomeParameters(Block):
    """The free numbers are the family's ancillary ones, then the coefficients. The defaults stand for no outcome."""

    family: Family = field(default_factory=Family)
    basis: Tensor = EMPTY  # (columns, columns): to the coefficients of the user's design in the family's working g
    blur: Tensor = EMPTY  # (columns, columns): see `_stretch`
    is_latent: Tensor = field(default_factory=EMPTY.flatten)  # (columns,): 1 for a column that involves subject effects
    recentring: Recentring | None = None
    covariate_scaling: Tensor = field(default_factory=lambda: EMPTY.view(2, 0))  # the observed columns' means and SDs
    knots: dict[str, list[float]] = field(default_factory=dict)  # of the splines in subject effects
    predictor: Predictor | None = None

    @property
    def columns(self) -> int:
        """The number of coefficients, with any hidden intercept."""
        return len(self.basis)

    @property
    @override
    def size(self) -> int:
        return self.family.ancillaries + self.columns

    @cached_property
    def read(self) -> tuple[tuple[str, Latent], ...]:
        """The latents that its curves read, by name."""
        assert self.predictor is not None
        names = {name for factor in self.predictor.curves.factors for name in names_in(factor.expression)}
        return tuple((name, latent) for name, latent in self.predictor.layout.latents.items() if name in names)

    @property
    def to_user(self) -> Affine:
        """For all the coefficients."""
        first = (torch.arange(self.columns, device=self.basis.device) == 0).double()
        return Affine(self.family.unit * self.basis, self.family.origin * first)

    def coefficients(self, population: Population) -> Tensor:
        """In the user's units, (chains, predictors, columns), with zero for a hidden intercept."""
        hidden = int(self.family.hides_intercept)
        return pad(self.to_user(population.outcome)[:, hidden:], (hidden, 0)).unflatten(1, (self.family.predictors, -1))

    def own(self, population: Population | Fields) -> tuple[Tensor, Tensor]:
        """See `Family.report`."""
        found = population if isinstance(population, dict) else population._asdict()
        return self.family.report(found["ancillary"], self.to_user(found["outcome"])[:, :1])

    def standardise(self, covariates: Tensor) -> Tensor:
        """`Cohort.covariates` as ones and the standardised columns that vary, (subjects, k); zero where unknown."""
        centre, spread = self.covariate_scaling
        return pad(((covariates[:, : len(centre)] - centre) / spread)[:, spread > 0].nan_to_num(0), (1, 0), value=1)

    def design(self, latents: Tensor, covariates: Tensor) -> Tensor:
        """`Predictor.design`, at covariates as `Cohort` has them."""
        assert self.predictor is not None
        return self.predictor.design(latents, self.standardise(covariates))

    @override
    def parameters(self, labels: Labels) -> list[Parameter]:
        family, columns = self.family, self.predictor.names if self.predictor else ()
        groups = [f"outcome[{level}]" for level in labels.classes[1:]] if family.predictors > 1 else ["outcome"]
        names = [f"{group}[{name}]" for group in groups for name in columns[family.hides_intercept :]]
        return [*map(Parameter, names), *family.own_parameters(labels.classes)]

    @override
    def constrain(self, free: Tensor, found: Fields) -> Tensor | None:
        found["ancillary"], free = free.tensor_split([self.family.ancillaries], 1)
        outcome, log_jacobian = self._stretch(free, found["ancillary"])
        found["outcome"] = outcome if self.recentring is None else outcome - self.recentring(found["mean"], outcome)
        return log_jacobian

    def _stretch(self, free: Tensor, ancillary: Tensor) -> tuple[Tensor, Tensor | None]:
        """Put the common scale of the coefficients on a log axis.

        Uncertainty about a subject's effects blurs g, so the data fix only coefficients / sqrt(1 + r^2),
        with r^2 = coefficients' blur coefficients. Sampling asinh(r) in place of r straightens the
        ridge along which all coefficients grow together. For survival that scale is the baseline's shape.
        """
        if self.family.scales_with_ancillary:
            log_scale = ancillary.mean(1)
            return free * log_scale[:, None].exp(), free.shape[1] * log_scale
        if not self.family.precision:
            return free, None
        radius = self._radius(free)
        ratio = radius.tanh() / radius
        scales = radius.cosh() * ratio**self.is_latent
        return free * scales, (scales.log().sum(1, keepdim=True) - ratio.log()).squeeze(1)

    def _radius(self, coefficients: Tensor) -> Tensor:
        return (((coefficients @ self.blur) * coefficients).sum(1, keepdim=True) + 1e-12).sqrt()

    @override
    def unconstrain(self, found: Fields) -> Tensor:
        ancillary, outcome = found["ancillary"], found["outcome"]
        outcome = outcome if self.recentring is None else outcome + self.recentring(found["mean"], outcome)
        if self.family.scales_with_ancillary:
            outcome = outcome / ancillary.mean(1, keepdim=True).exp()
        elif self.family.precision:
            radius = self._radius(outcome).asinh()
            outcome = outcome / (radius.cosh() * (radius.tanh() / radius) ** self.is_latent)
        return torch.cat([ancillary, outcome], 1)

    @override
    def report(self, population: Population) -> Tensor:
        shown = self.to_user(population.outcome)[:, int(self.family.hides_intercept) :]
        return torch.cat([shown, self.own(population)[0]], 1)

    @override
    def restore(self, values: Tensor) -> Fields:
        outcome, own = values.tensor_split([self.columns - self.family.hides_intercept], 1)
        ancillary, intercept = self.family.restore(own)
        outcome = outcome if intercept is None else torch.cat([intercept, outcome], 1)
        return {"ancillary": ancillary, "outcome": self.to_user.inverse(outcome)}

    @override
    def outward(self, free: Tensor) -> Tensor:
        return pad(-torch.ones_like(free[..., : self.family.ancillaries]), (0, self.columns))

    @override
    def prior(self, choices: Mapping[str, Choice], parameters: list[Parameter]) -> OutcomePrior:
        hidden = int(self.family.hides_intercept)
        own = {each: each.choice(choices) for each in parameters[self.columns - hidden :]}
        for (name, support, _), choice in own.items():
            if choice and support.low < 0:
                choice.require(name, ON_THE_LINE)
            if support.increasing and len(set(own.values())) > 1:
                raise InputError(f"The {group_of(name)}s share one prior: write it under {group_of(name)}.")
        stated, chosen = list(own.values()), [each.choice(choices) for each in parameters[: self.columns - hidden]]
        chosen, sd = [None] * hidden + chosen, OBSERVED_SD + (LATENT_SD - OBSERVED_SD) * self.is_latent
        if hidden and stated[0]:
            sd[0] = FLAT_SD
        flat = sd.new_tensor([FLAT_SD**2 * bool(choice) for choice in stated[hidden:]]).diag()
        coefficients = StandardT.linear(chosen, *self.to_user, 0 * sd, sd)
        standard = StandardT.join([StandardT.normal(self.family.ancillary_covariance + flat), coefficients])
        recentring = (
            None if self.recentring and any(chosen[each] for each in self.recentring.changed) else self.recentring
        )
        return OutcomePrior(standard, self, coefficients, recentring, own, StandardT.chosen(stated))


@dataclass(frozen=True)
class OutcomePrior(BlockPrior):
    """The user's priors on a family's own parameters are not linear in the free numbers, so they stand apart."""

    block: OutcomeParameters
    coefficients: StandardT  # the part of `standard` for those
    recentring: Recentring | None  # given if the prior is on the centred coefficients
    own: dict[Parameter, Choice | None]
    stated: StandardT  # of `own`

    def centred(self, population: Population) -> Tensor:
        """The numbers of `coefficients`."""
        outcome = population.outcome
        return outcome if self.recentring is None else outcome + self.recentring(population.mean, outcome)

    @override
    def terms(self, population: Population) -> tuple[list[Tensor], list[Tensor]]:
        further = [self.stated.log_density_through(*self.block.own(population))] if any(self.own.values()) else []
        return [population.ancillary, self.centred(population)], further

    @override
    def draw(self, count: int, random: np.random.Generator, found: Fields) -> None:
        family = self.block.family
        found["ancillary"], outcome = self.standard.draw(count, random).tensor_split([family.ancillaries], 1)
        found["outcome"] = outcome if self.recentring is None else outcome - self.recentring(found["mean"], outcome)
        if not any(self.own.values()):
            return
        own = redraw(self.block.own(found)[0], self.own, random)
        (first, first_choice), (basis, origin) = next(iter(self.own.items())), self.block.to_user
        found["ancillary"], intercept = family.restore(own.sort().values if first.support.increasing else own)
        if intercept is not None and first_choice:
            found["outcome"][:, 0] = (intercept[:, 0] - origin[0] - found["outcome"][:, 1:] @ basis[0, 1:]) / basis[
                0, 0
            ]
