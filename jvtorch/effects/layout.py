"""Which effects a subject has, and where each lies on the last axis of a tensor of them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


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

    def named(self, latents: Tensor) -> dict[str, Tensor]:
        """The value of every latent name that varies by subject."""
        values, u = {name: latents[..., place] for name, place in self.linear.items()}, latents[..., self.log_variance]
        values = (values if self.terms else {}) | (variance_names(u, u.exp()) if self.random_variance else {})
        return values | self.further_named(latents.unbind(-1))

    def further_named(self, effects: Sequence[Tensor]) -> dict[str, Tensor]:
        """The values of `further`, from each effect's."""
        values = {name: effects[place] for name, place in self.further.items()}
        return values | ({"inertia": inertia_of(values["inertia"], self.inertia)} if self.inertia else {})


def inertia_of(effect: Tensor, kind: str) -> Tensor:
    """The correlation itself."""
    return effect.tanh() if kind == "signed" else effect.sigmoid()


def variance_names(log_variance: Tensor, variance: Tensor) -> dict[str, Tensor]:
    """The three names of the subject's variance."""
    return {"variance": variance, "sd": variance.sqrt(), "log_variance": log_variance}


def inertia_link(correlation: Tensor, kind: str) -> Tensor:
    """Undo `inertia_of`."""
    return correlation.atanh() if kind == "signed" else correlation.logit()
