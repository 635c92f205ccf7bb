"""Which effects a subject has, and where each lies on the last axis of a tensor of them."""

from typing import NamedTuple

from torch import Tensor


class EffectLayout(NamedTuple):
    """The effects are the coefficients b and the log variance u. The "latents", which outcomes read, add `level`.

    Given u, b is normal a posteriori too. Without a random variance u keeps its place, with an SD that nothing uses.
    """

    terms: int  # q
    random_variance: bool
    correlate: str
    has_intercept: bool = True  # without one there is no b0

    @property
    def coefficients(self) -> slice:
        """Where b lies."""
        return slice(self.terms)

    @property
    def log_variance(self) -> int:
        """Where u lies."""
        return self.terms

    @property
    def size(self) -> int:
        """The number of effects."""
        return self.terms + 1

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
        return [*self.linear][self.coefficients] + ["log_variance"] * self.random_variance

    @property
    def varying(self) -> int:
        """How many effects vary."""
        return self.terms + self.random_variance

    @property
    def correlated(self) -> int:
        """How many of the leading effects are correlated."""
        return {"all": self.varying, "coefficients": self.terms, "none": 0}[self.correlate]

    def named(self, latents: Tensor) -> dict[str, Tensor]:
        """The value of every latent name that varies by subject."""
        values, u = {name: latents[..., place] for name, place in self.linear.items()}, latents[..., self.log_variance]
        return (values if self.terms else {}) | (variance_names(u, u.exp()) if self.random_variance else {})


def variance_names(log_variance: Tensor, variance: Tensor) -> dict[str, Tensor]:
    """The three names of the subject's variance."""
    return {"variance": variance, "sd": variance.sqrt(), "log_variance": log_variance}
