"""The parameters of several markers and outcomes: each one's own blocks, around one covariance of all the effects."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import override

import numpy as np
import torch
from torch import Tensor

from jvtorch.effects.covariance import EffectCovariance
from jvtorch.effects.joined import JoinedLayout
from jvtorch.effects.traits import AnyTraits
from jvtorch.joint.ordered import Ordered
from jvtorch.joint.parameters import JointParameters
from jvtorch.outcomes.parameters import OutcomeParameters
from jvtorch.parameters.blocks import Block, BlockPrior, Fields, Labels, Parameter, Population
from jvtorch.parameters.correlations import triangular_factor
from jvtorch.parameters.prefixes import choices_for, prefixed, split_prefix
from jvtorch.parameters.priors import Choice

type Joint = JointParameters | CompositeParameters


@contextmanager
def _within(found: Fields, index: int) -> Iterator[Fields]:
    """One part's fields, to read and to add to."""
    start = f"{index}."
    yield (own := {name.removeprefix(start): each for name, each in found.items() if name.startswith(start)})
    found |= {start + name: each for name, each in own.items()}


@dataclass(frozen=True)
class PartPrior(BlockPrior):
    """That of a block within one of `Population.parts`."""

    inner: BlockPrior
    index: int

    @override
    def terms(self, population: Population) -> tuple[list[Tensor], list[Tensor]]:
        return self.inner.terms(population.parts[self.index])

    @override
    def draw(self, count: int, random: np.random.Generator, found: Fields) -> None:
        with _within(found, self.index) as own:
            self.inner.draw(count, random, own)


@dataclass(frozen=True)
class _Part(Block):
    """A block that works within one of `Population.parts`."""

    inner: Block
    index: int
    prefix: str

    @property
    def size(self) -> int:
        return self.inner.size

    def parameters(self, labels: Labels) -> list[Parameter]:
        own = self.inner.parameters(labels.parts[self.index])
        return [each._replace(name=prefixed(self.prefix, each.name)) for each in own]

    def start(self) -> Tensor:
        return self.inner.start()

    def constrain(self, free: Tensor, found: Fields) -> Tensor | None:
        with _within(found, self.index) as own:
            return self.inner.constrain(free, own)

    def unconstrain(self, found: Fields) -> Tensor:
        with _within(found, self.index) as own:
            return self.inner.unconstrain(own)

    def report(self, population: Population) -> Tensor:
        return self.inner.report(population.parts[self.index])

    def restore(self, values: Tensor) -> Fields:
        return {f"{self.index}.{name}": each for name, each in self.inner.restore(values).items()}

    def prior(self, choices: Mapping[str, Choice], parameters: list[Parameter]) -> BlockPrior:
        own = [each._replace(name=split_prefix(each.name)[1]) for each in parameters]
        inner = self.inner.prior(choices_for(self.prefix, choices), own)
        return PartPrior(inner.standard, inner, self.index)

    def outward(self, free: Tensor) -> Tensor:
        return self.inner.outward(free)

    def inside(self, free: Tensor) -> Tensor:
        return self.inner.inside(free)


class _JoinedCovariance(EffectCovariance[JoinedLayout]):
    @override
    def prior(self, choices: Mapping[str, Choice], parameters: list[Parameter]) -> BlockPrior:
        spelled = dict(choices)
        for name, *_ in parameters[: self.layout.varying]:
            prefix, plain = split_prefix(name)
            own = choices_for(prefix, choices)
            if choice := own.get(plain, choices.get(f"{prefix}random_sd") if prefix else None):
                spelled[name] = choice
        return super().prior(spelled, parameters)


@dataclass(frozen=True)
class CompositeParameters(Ordered):
    """See `JoinedLayout` for the orders of the effects. A marker's own covariance and outcome play no part."""

    layout: JoinedLayout
    markers: tuple[JointParameters, ...]
    outcome_prefixes: tuple[str, ...] = ()
    outcome_blocks: tuple[OutcomeParameters, ...] = ()

    @property
    @override
    def outcomes(self) -> tuple[OutcomeParameters, ...]:
        return self.outcome_blocks

    @cached_property
    def effects(self) -> EffectCovariance[JoinedLayout]:
        """Their covariance."""
        basis = self.markers[0].twins.new_zeros(self.layout.size, self.layout.size)
        for marker, places in zip(self.markers, self.layout.places, strict=True):
            rows = torch.tensor(places, dtype=torch.long)
            basis[rows[:, None], rows] = marker.effects.basis[: len(rows), : len(rows)]
        return _JoinedCovariance(self.layout, basis)

    @cached_property
    @override
    def blocks(self) -> tuple[Block, ...]:
        markers = [
            _Part(block, index, prefix)
            for index, (prefix, marker) in enumerate(zip(self.layout.prefixes, self.markers, strict=True))
            for block in marker.blocks[:-1]
            if block is not marker.effects and block.size
        ]
        outcomes = enumerate(zip(self.outcome_prefixes, self.outcomes, strict=True), len(self.markers))
        return *markers, self.effects, *(_Part(block, index, prefix) for index, (prefix, block) in outcomes)

    @property
    def places(self) -> tuple[tuple[int, ...], ...]:
        """See `JoinedLayout.places`."""
        return self.layout.places

    def marker_populations(self, population: Population) -> tuple[Population, ...]:
        """Each marker's own fields."""
        return population.parts[: len(self.markers)]

    def outcome_populations(self, population: Population) -> tuple[Population, ...]:
        """Each outcome's own fields."""
        return population.parts[len(self.markers) :]

    def split_effects(self, effects: Tensor) -> tuple[Tensor, ...]:
        """Each marker's own."""
        return effects.split(self.layout.sizes, -1)

    @cached_property
    def order(self) -> list[int]:
        """Takes the markers' varying effects, one marker after another, to the covariance's order."""
        return np.argsort([place for places in self.places for place in places]).tolist()

    def slopes(self, population: Population) -> Tensor | None:
        """See `JointParameters`."""
        own = [marker.slopes(part) for marker, part in zip(self.markers, population.parts, strict=False)]
        if (some := next((each for each in own if each is not None), None)) is None:
            return None
        sizes = [(len(some), len(places), some.shape[2]) for places in self.places]
        rows = [some.new_zeros(size) if each is None else each for each, size in zip(own, sizes, strict=True)]
        return torch.cat(rows, 1)[:, self.order]

    @cached_property
    def effect_rows(self) -> Tensor:
        """Where each row of the covariance lies among the effects."""
        starts = accumulate(self.layout.sizes, initial=0)
        rows = [start + own for start, places in zip(starts, self.places, strict=False) for own in range(len(places))]
        return torch.tensor(rows, dtype=torch.long)[self.order]

    def own_centre(self, population: Population, traits: AnyTraits) -> Tensor:
        """See `JointParameters`."""
        parts = zip(self.markers, population.parts, traits.markers, strict=False)
        centres = [marker.own_centre(part, own) for marker, part, own in parts]
        size = max(each.shape[1] for each in centres)
        return torch.cat([each.expand(-1, size, -1) for each in centres], 2)

    def effects_at(self, population: Population, traits: AnyTraits, working: Tensor) -> Tensor:
        """Effects (..., subjects, effects) at working deviations from `own_centre`, for a batch of one."""
        deviations = working.new_zeros(*working.shape[:-1], sum(self.layout.sizes))
        deviations[..., self.effect_rows] = working @ self.effects.basis.T
        return self.own_centre(population, traits)[0] + deviations

    def marginal(self, population: Population, index: int) -> Population:
        """One marker's, with the covariance of its own effects."""
        places, size = list(self.layout.places[index]), self.markers[index].layout.size
        factor = torch.eye(size, dtype=torch.float64).repeat(len(population.mean), 1, 1)
        factor[:, : len(places), : len(places)] = triangular_factor(population.scale_tril[:, places])
        return population.parts[index]._replace(scale_tril=factor)

    def joined(self, markers: list[Population]) -> Population:
        """With the effects of different markers uncorrelated, and the outcomes at their start."""
        population = self.constrain(self.start()[None])[0]
        covariance = torch.zeros_like(population.scale_tril)
        for marker, places in zip(markers, self.layout.places, strict=True):
            rows = torch.tensor(places, dtype=torch.long)
            covariance[:, rows[:, None], rows] = marker.covariance[:, : len(rows), : len(rows)]
        parts = (*markers, *population.parts[len(markers) :])
        return population._replace(scale_tril=torch.linalg.cholesky(covariance), parts=parts)

    def latents(self, population: Population, effects: Tensor, traits: AnyTraits) -> Tensor:
        """See `JointParameters`. They lack the courses."""
        parts = zip(self.markers, population.parts, self.split_effects(effects), traits.markers, strict=False)
        return torch.cat([marker.latents(part, values, own) for marker, part, values, own in parts], -1)
