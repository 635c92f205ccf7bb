"""What the families' predictive checks share."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np


class Check(NamedTuple):
    """A statistic of the outcome, and what a figure or a shared report needs to know of it."""

    name: str
    about: Literal["decile", "survival", "class", "column", "shape"] = "shape"
    at: float | str = ""  # which decile, time or column
    quantity: str = ""  # what is summed in a decile


type Statistics = Callable[[Any], dict[Check, float]]  # of `Observations.arrays`


class Fitted(NamedTuple):
    """The subjects with an outcome, at one draw of the parameters and of their own effects."""

    observed: Any  # `Observations.arrays`
    levels: Sequence[str]
    columns: Sequence[str]
    design: np.ndarray  # (subjects, columns)
    linear: np.ndarray  # (subjects, predictors)
    distribution: Any
    random: np.random.Generator

    @property
    def standard_design(self) -> np.ndarray:
        """Without its intercept."""
        return (self.design[:, 1:] - self.design[:, 1:].mean(0)) / self.design[:, 1:].std(0)

    def by_column(self, words: str, values: np.ndarray) -> dict[Check, float]:
        """Name a statistic of each column of `standard_design`."""
        return dict(zip([Check(f"{words}: {name}", "column", name) for name in self.columns[1:]], values, strict=True))

    def class_counts(self, outcome: np.ndarray) -> dict[Check, float]:
        """The subjects in each class."""
        checks = [Check(f"subjects in class {level}", "class") for level in self.levels]
        return {check: (outcome == code).sum() for code, check in enumerate(checks)}

    def deciles(self, quantity: str, score: np.ndarray, of: str = "") -> Callable[[np.ndarray], dict[Check, float]]:
        """A function that sums values by decile of `score`. Ties are broken at random."""
        shuffled = self.random.permutation(len(score))
        order, decile = shuffled[score[shuffled].argsort()], np.arange(len(score)) * 10 // len(score)
        checks = [Check(f"{quantity} in {of}decile {number}", "decile", number, quantity) for number in range(1, 11)]
        return lambda values: dict(zip(checks, np.bincount(decile, values[order], 10), strict=True))


def event_statistics(fitted: Fitted) -> Statistics:
    """The events in all, and by decile of risk."""
    by_decile = fitted.deciles("events", fitted.linear[:, 0], "risk ")
    return lambda seen: {Check("events in all", "class"): seen.value.sum()} | by_decile(seen.value)
