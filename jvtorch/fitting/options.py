"""How to run a fit."""

import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from jvtorch.errors import InputError, require_known

# Every draw is kept in memory. At this many, Monte Carlo error is 0.3% of an SD.
MOST_DRAWS = 100_000  # per chain
MOST_TOTAL_DRAWS = 64 * MOST_DRAWS  # a default run has up to 64 chains
POINTS = (4, 8, 16, 32, 64, 128, 256)
MOST_SEED = 2**63 - 1


def require_count(name: str, value: object, least: int = 1, most: int = 10**7) -> None:
    """Refuse anything but a whole number in a range."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise InputError(f"`{name}` must be a whole number from {least} to {most:,}; it is {value!r}.")


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `JointModel.fit`, which documents them."""

    method: str = "hmc"
    device: Any = "auto"
    seed: int | None = None
    chains: int | None = None
    draws: int | None = None
    max_draws: int = 5000
    compile: bool | int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    checkpoint_every: float = 10.0
    max_time: float | None = None
    progress: bool = True
    points: int | None = None

    def __post_init__(self) -> None:
        require_known("method", [self.method], ("hmc", "svi", "ml"))
        limits = {"seed": (0, MOST_SEED), "chains": (1, 4096), "draws": (4, MOST_DRAWS), "max_draws": (4, MOST_DRAWS)}
        for name, (least, most) in limits.items():
            if (value := getattr(self, name)) is not None or name == "max_draws":
                require_count(name, value, least, most)
                object.__setattr__(self, name, int(value))
        for name, seconds in (("checkpoint_every", self.checkpoint_every), ("max_time", self.max_time or 0)):
            if not (isinstance(seconds, int | float) and seconds >= 0):
                raise InputError(f"`{name}` is a number of seconds; it is {seconds!r}.")
        if not isinstance(self.compile, int | None) or not isinstance(self.progress, bool):
            raise InputError("`compile` and `progress` are true or false.")
        if self.points is not None and not (isinstance(self.points, int) and self.points in POINTS):
            raise InputError(f"`points` is one of {', '.join(map(str, POINTS))}; it is {self.points!r}.")
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise InputError(f"`checkpoint` is the path of a file; it is {self.checkpoint!r}.")
        if self.max_time is not None and self.checkpoint is None:
            raise InputError("`max_time` needs a `checkpoint`, or the stopped run would be lost.")
        if self.method != "hmc" and self.chains not in (None, 1):
            raise InputError(f"{self.method.upper()} has no chains. Leave `chains` out, or use method='hmc'.")
        most = MOST_TOTAL_DRAWS // (self.chains or 1)
        if self.max_draws == Options.max_draws:
            object.__setattr__(self, "max_draws", min(self.max_draws, most))
        if (kept := self.draws or self.max_draws) > most:
            raise InputError(
                f"{self.chains:,} chains of {kept:,} draws exceed the {MOST_TOTAL_DRAWS:,} that a fit can keep. "
                f"Give fewer `chains`, or `{'draws' if self.draws else 'max_draws'}` of at most {most:,}."
            )

    @classmethod
    def from_mapping(cls, given: Mapping[str, Any]) -> Options:
        """Like the constructor, but a misspelt name gets the nearest right one."""
        require_known("fit option", given, [each.name for each in fields(cls)])
        return cls(**given)

    @classmethod
    def for_refits(cls, given: Mapping[str, Any]) -> Options:
        """The options of a call that fits several times."""
        if given.get("checkpoint") is not None:
            raise InputError("A checkpoint holds one fit, and this call makes several. Leave `checkpoint` out.")
        return cls.from_mapping(given)
