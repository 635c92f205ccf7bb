"""The effects and latents of several markers, side by side."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from jvtorch.effects.layout import EffectLayout, Latent


class Course(NamedTuple):
    """A latent that moves with time: a marker's value, slope or average, or for its sd the log variance."""

    marker: int
    function: str


class JoinedLayout(NamedTuple):
    """Three orders are in use.

    "Effects" are each marker's in turn, as `EffectLayout` has them. "Latents" are each marker's latents in turn, then
    the courses. The covariance is of the effects that vary, with the correlated ones first.
    """

    prefixes: tuple[str, ...]
    markers: tuple[EffectLayout, ...]
    read: tuple[tuple[str, int, str], ...] = ()  # each name in an outcome, its marker, and `Composite.find`'s word

    @property
    def _order(self) -> list[tuple[int, int]]:
        """The marker and own place of each row of the covariance."""
        pairs = [(index, place) for index, each in enumerate(self.markers) for place in range(each.varying)]
        return sorted(pairs, key=lambda pair: pair[1] >= self.markers[pair[0]].correlated)

    @property
    def places(self) -> tuple[tuple[int, ...], ...]:
        """For each marker, the rows of the covariance that its varying effects have."""
        order = self._order
        return tuple(
            tuple(order.index((index, place)) for place in range(each.varying))
            for index, each in enumerate(self.markers)
        )

    @property
    def names(self) -> list[str]:
        """Of the covariance's rows."""
        return [self.prefixes[index] + self.markers[index].names[place] for index, place in self._order]

    @property
    def kinds(self) -> list[str]:
        """See `EffectLayout`."""
        return [self.markers[index].kinds[place] for index, place in self._order]

    @property
    def varying(self) -> int:
        """The size of the covariance."""
        return sum(each.varying for each in self.markers)

    @property
    def size(self) -> int:
        """The same, since it has no row to spare."""
        return self.varying

    @property
    def correlated(self) -> int:
        """How many of its leading rows are correlated."""
        return sum(each.correlated for each in self.markers)

    @property
    def sizes(self) -> list[int]:
        """The number of each marker's effects."""
        return [each.size for each in self.markers]

    @property
    def starts(self) -> list[int]:
        """Where each marker's latents start, and then the courses."""
        return list(accumulate((size + 1 for size in self.sizes), initial=0))

    @property
    def courses(self) -> list[Course]:
        """Those that any outcome reads."""
        return list(dict.fromkeys(Course(marker, word) for name, marker, word in self.read if name.endswith(")")))

    @property
    def own_latents(self) -> dict[str, Latent]:
        """Each marker's, with its prefix."""
        parts = zip(self.prefixes, self.markers, self.starts, strict=False)
        return {
            prefix + name: Latent(start + each.place, each.link)
            for prefix, marker, start in parts
            for name, each in marker.latents.items()
        }

    @property
    def latents(self) -> dict[str, Latent]:
        """With the courses, and any other spelling that an outcome uses."""
        found, courses = self.own_latents, self.courses
        for name, marker, word in self.read:
            if name.endswith(")"):
                found[name] = Latent(self.starts[-1] + courses.index(Course(marker, word)), "sd" * (word == "sd"))
            elif own := found.get(self.prefixes[marker] + word):
                found[name] = own
        return found

    @property
    def linear(self) -> dict[str, int]:
        """None, since the points take every latent by its name."""
        return {}

    @property
    def further(self) -> dict[str, int]:
        """So these are all of them."""
        return {name: each.place for name, each in self.latents.items()}

    @property
    def log_variance(self) -> int:
        """Any place will do, for the same reason."""
        return 0

    def named(self, latents: Tensor) -> dict[str, Tensor]:
        """The values of the names, from latents (..., places) that may lack the courses."""
        return self.further_named(latents.unbind(-1))

    def further_named(self, effects: Sequence[Tensor]) -> dict[str, Tensor]:
        """See `named`."""
        return {name: each(effects[each.place]) for name, each in self.latents.items() if each.place < len(effects)}
