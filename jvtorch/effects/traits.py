"""What a subject's covariates say of its effects: the shift in their means, and its own part of `level`."""

from typing import NamedTuple

from torch import Tensor


class Shifts(NamedTuple):
    """The scales of `effect_mean`, whose f coefficients are the pairs of an effect and a covariate that are free."""

    pairs: tuple[tuple[int, int], ...]  # each one's place among the effects, and among the covariates' columns
    basis: Tensor  # (f, f): the user's coefficients are basis @ working
    loadings: Tensor  # (f, q + 1, k): what each working coefficient adds to the working effects, per score
    carry: Tensor  # (p + 1 + s, f): how much of each the working mean and log variance could express instead

    def slopes(self, working: Tensor) -> Tensor:
        """The working effects per score, (chains, q + 1, k), from working coefficients (chains, f)."""
        return (working @ self.loadings.flatten(1)).unflatten(1, self.loadings.shape[1:])


class AverageDesigns(NamedTuple):
    """The average subject's designs, averaged over the cohort's visits. They define `level`."""

    fixed: Tensor  # (p,)
    random: Tensor  # (q,)
    own_random: tuple[int, ...] = ()  # the random columns whose average differs between subjects


class Traits(NamedTuple):
    """Subjects are on the last axis, in working units. A field is None where no subject needs it."""

    scores: Tensor | None = None  # (k, subjects): the whitened effect covariates, or their expectations
    doubt: Tensor | None = None  # (r, subjects): the covariance of a subject's scores, as weights on `doubts`
    level_fixed: Tensor | None = None  # (p + 1, subjects): `Weights.reached` turns it into a subject's own part
    level_random: Tensor | None = None  # (q, subjects): a subject's weights on b, less the cohort's
    level_visits: Tensor | None = None  # (visits, q + w, subjects): weighted terms of b, and those of `between`
    doubts: Tensor | None = None  # (r, k, k)

    @property
    def markers(self) -> tuple[Traits, ...]:
        """As `MarkerTraits` have them."""
        return (self,)

    @property
    def shared(self) -> Traits:
        """Those that shift the effects' means, which are the same for every marker."""
        return Traits(self.scores, self.doubt, doubts=self.doubts)

    @property
    def of_level(self) -> Traits:
        """The others."""
        return self._replace(scores=None, doubt=None, doubts=None)

    def select(self, index: Tensor | slice) -> Traits:
        """Some of the subjects."""
        fields = (None if field is None else field[..., index].contiguous() for field in self[:-1])
        return Traits._make([*fields, self.doubts])

    def shift(self, slopes: Tensor | None) -> Tensor | None:
        """The means of (b, u) less the population's, (q + 1, chains, subjects), from `Shifts.slopes`."""
        if slopes is None or self.scores is None:
            return None
        rows = slopes.to(self.scores.dtype).transpose(0, 1)
        return (rows.flatten(0, 1) @ self.scores).unflatten(0, rows.shape[:2])

    def covariance(self, covariance: Tensor, slopes: Tensor | None) -> Tensor:
        """That of (b, u) given what is known of a subject's covariates: (q + 1, q + 1, chains, subjects or 1).

        A subject who lacks a covariate has the spread that it explains, on top of `covariance` (chains, ...).
        """
        shared = covariance.permute(1, 2, 0)[..., None]
        if slopes is None or self.doubt is None or self.doubts is None:
            return shared
        # Plain sums, since `einsum` would fix these sizes in the compiled kernel.
        rows = slopes.transpose(0, 1)[:, :, None]
        weighed = (rows[..., None, :] * self.doubts.to(slopes.dtype)).sum(-1)
        added = (weighed[:, None] * rows).sum(-1)
        return shared + (added.flatten(0, 2) @ self.doubt.to(slopes.dtype)).unflatten(0, added.shape[:3])

    def own_level(self, reached: Tensor) -> Tensor | float:
        """The part (chains, subjects) of `level` that the marker's subject-level terms add to the cohort's."""
        return 0.0 if self.level_fixed is None else reached.to(self.level_fixed.dtype) @ self.level_fixed

    def own_weights(self, between: Tensor | None) -> Tensor | None:
        """A subject's weights on b in `level`, less the cohort's: (q, chains or 1, subjects)."""
        plain = None if self.level_random is None else self.level_random[:, None]
        if self.level_visits is None or between is None:
            return plain
        random, terms = self.level_visits[:, :, None].split(
            [self.level_visits.shape[1] - between.shape[1], between.shape[1]], 1
        )
        widening = ((terms * between.T.to(terms.dtype)[:, :, None]).sum(1, keepdim=True) / 2).exp() - 1
        return (random * widening).sum(0) + (0 if plain is None else plain)


class MarkerTraits(NamedTuple):
    """The `Traits` of each marker."""

    markers: tuple[Traits, ...]

    @property
    def shared(self) -> Traits:
        """See `Traits`."""
        return next((each.shared for each in self.markers if each.scores is not None), Traits())

    def select(self, index: Tensor | slice) -> MarkerTraits:
        """Some of the subjects."""
        return MarkerTraits(tuple(each.select(index) for each in self.markers))


type AnyTraits = Traits | MarkerTraits
