"""Which effects a subject has, and where each lies on the last axis of a tensor of them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

POWERS = {"variance": 1.0, "sd": 0.5}  # of the variance
FARTHEST_LOG = 60.0  # float32 holds its exponential


class Latent(NamedTuple):
    """A name that an outcome may read: a function of one of the latents, which are normal."""

    place: int
    link: str = ""  # one of `POWERS`, a kind of inertia, or none

    def __call__(self, normal: Tensor) -> Tensor:
        """Its value, from that latent's."""
        if self.link in POWERS:
            return (POWERS[self.link] * normal.clamp(-FARTHEST_LOG, FARTHEST_LOG)).exp()
        return inertia_of(normal, self.link) if self.link else normal

    def inverse(self, value: Tensor) -> Tensor:
        """Undo it."""
        if self.link in POWERS:
            return value.log() / POWERS[self.link]
        return inertia_link(value, self.link) if self.link else value


class Layout(Protocol):
    """What an outcome's predictor needs to know of the latents. See `EffectLayout`."""

    @property
    def latents(self) -> dict[str, Latent]: ...  # noqa: D102
    @property
    def linear(self) -> dict[str, int]: ...  # noqa: D102
    @property
    def log_variance(self) -> int: ...  # noqa: D102
    @property
    def further(self) -> dict[str, int]: ...  # noqa: D102
    def named(self, latents: Tensor) -> dict[str, Tensor]: ...  # noqa: D102
    def further_named(self, effects: Sequence[Tensor]) -> dict[str, Tensor]: ...  # noqa: D102


class EffectLayout(NamedTuple):
    """The effects are the coefficients b, the log variance u, its slopes, and the inertia on the scale of its link.

    The "latents", which outcomes read, add `level`. Without a random variance u comes last, with an SD that nothing
    uses. Shapes give the number of effects as q + 1, which is all that a model without slopes or inertia has.
    """

    terms: int  # q
    random_variance: bool
    correlate: str
    has_intercept: bool = True  # without one there is no b0
    slopes: int = 0  # r
    inertia: str = ""  # "positive", with a logit link; "signed", with an atanh link; or none

    @property
    def coefficients(self) -> slice:
        """Where b lies."""
        return slice(self.terms)

    @property
    def log_variance(self) -> int:
        """Where u lies."""
        return self.terms + (bool(self.inertia) and not self.random_variance)

    @property
    def variance_slopes(self) -> slice:
        """Where u1, u2, ... lie."""
        return slice(self.terms + 1, self.terms + 1 + self.slopes)

    @property
    def further(self) -> dict[str, int]:
        """The places of u1, u2, ... and inertia."""
        slopes = {f"u{number}": self.terms + number for number in range(1, self.slopes + 1)}
        return slopes | ({"inertia": self.varying - 1} if self.inertia else {})

    @property
    def size(self) -> int:
        """The number of effects."""
        return self.terms + 1 + self.slopes + bool(self.inertia)

    @property
    def level(self) -> int:
        """Where `level` lies among the latents."""
        return self.size

    @property
    def linear(self) -> dict[str, int]:
        """The places of the latents that are linear in b: b0, b1, ... and level."""
        return {f"b{place + (not self.has_intercept)}": place for place in range(self.terms)} | {"level": self.level}

    @property
    def names(self) -> list[str]:
        """The effects that vary, which come first."""
        return [*self.linear][self.coefficients] + ["log_variance"] * self.random_variance + [*self.further]

    @property
    def varying(self) -> int:
        """How many effects vary."""
        return self.size - (not self.random_variance)

    @property
    def correlated(self) -> int:
        """How many of the leading effects are correlated."""
        return {"all": self.varying, "coefficients": self.terms, "none": 0}[self.correlate]

    @property
    def kinds(self) -> list[str]:
        """What each of `names` is."""
        return (
            ["coefficient"] * self.terms
            + ["log_variance"] * self.random_variance
            + ["inertia" if name == "inertia" else "slope" for name in self.further]
        )

    @property
    def latents(self) -> dict[str, Latent]:
        """Every latent name that varies by subject."""
        found = {name: Latent(place) for name, place in self.linear.items() if self.terms}
        if self.random_variance:
            found |= {name: Latent(self.log_variance, name * (name in POWERS)) for name in (*POWERS, "log_variance")}
        return found | {name: Latent(at, self.inertia * (name == "inertia")) for name, at in self.further.items()}

    @property
    def own_latents(self) -> dict[str, Latent]:
        """The same: see `JoinedLayout`."""
        return self.latents

    def named(self, latents: Tensor) -> dict[str, Tensor]:
        """Their values, from the latents (..., q + 2)."""
        return {name: each(latents[..., each.place]) for name, each in self.latents.items()}

    def further_named(self, effects: Sequence[Tensor]) -> dict[str, Tensor]:
        """The values of `further`, from each effect's."""
        return {name: self.latents[name](effects[place]) for name, place in self.further.items()}


def inertia_of(effect: Tensor, kind: str) -> Tensor:
    """The correlation itself."""
    return effect.tanh() if kind == "signed" else effect.sigmoid()


def variance_names(log_variance: Tensor, variance: Tensor) -> dict[str, Tensor]:
    """The three names of the subject's variance."""
    return {"variance": variance, "sd": variance.sqrt(), "log_variance": log_variance}


def inertia_link(correlation: Tensor, kind: str) -> Tensor:
    """Undo `inertia_of`."""
    return correlation.atanh() if kind == "signed" else correlation.logit()
