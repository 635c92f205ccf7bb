"""The distributions that priors are made of. torch's LKJ sampler is wrong beyond two dimensions, so NumPy draws."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
lazy from scipy.special import stdtr, stdtrit

from jvtorch.errors import InputError, require_known

ARGUMENTS = {
    "normal": ("m", "sd"),
    "student_t": ("df", "m", "scale"),
    "half_normal": ("s",),
    "half_student_t": ("df", "s"),
    "gamma_precision": ("shape", "rate"),
    "gamma": ("shape", "rate"),
    "lkj": ("eta",),
    "inverse_wishart": ("k", "s"),
}
ON_THE_LINE = ("normal", "student_t")
WITH_HALVES = (*ON_THE_LINE, "half_normal", "half_student_t")
NORMAL_FREEDOM = 1e12  # a Student t that float64 cannot tell from the normal
FLAT_SD = 1e4  # for a number whose prior is stated elsewhere
LEAST_PRECISION = 1e-200  # a vague gamma prior's draws underflow


def group_of(name: str) -> str:
    """`mean` for `mean[age]` and for `bili.mean[age]`."""
    return name.split("[")[0].rpartition(".")[2]


class Choice(NamedTuple):
    """A prior as the user wrote it."""

    family: str
    values: tuple[float, ...]

    @classmethod
    def parse(cls, key: str, text: object, accepted: Sequence[str]) -> Choice:
        """Check its spelling, its numbers, and that its family is `accepted`."""
        match = re.fullmatch(r"\s*(\w+)\s*\((.*)\)\s*", text) if isinstance(text, str) else None
        if match is None:
            raise InputError(f"The prior for {key} must be text such as 'normal(0, 1)'; it is {text!r}.")
        family = match[1]
        require_known("prior family", [family], ARGUMENTS)
        cls(family, ()).require(key, accepted)
        try:
            values = dict(zip(ARGUMENTS[family], map(float, match[2].split(",")), strict=True))
        except ValueError:
            usage = f"{family}({', '.join(ARGUMENTS[family])})"
            raise InputError(f"The prior for {key} is {text!r}; write {usage}.") from None
        for argument, value in values.items():
            if not math.isfinite(value) or (argument != "m" and value <= 0):
                raise InputError(
                    f"In the prior for {key}, {text}, {argument} must be finite{' and positive' * (argument != 'm')}."
                )
        return cls(family, tuple(values.values()))

    def require(self, key: str, accepted: Sequence[str]) -> None:
        """Refuse a family that is not `accepted`."""
        if not accepted:
            raise InputError(f"{key} takes its default prior alone.")
        if self.family not in accepted:
            raise InputError(f"{key} cannot have a {self.family} prior. It takes {' or '.join(accepted)}.")

    def as_t(self) -> tuple[float, float, float]:
        """Degrees of freedom, location and scale, for the normal and t families and their halves."""
        freedom = self.values[0] if "student_t" in self.family else NORMAL_FREEDOM
        return freedom, 0.0 if self.family.startswith("half") else self.values[-2], self.values[-1]

    def draw(self, low: float, high: float, count: int, random: np.random.Generator) -> np.ndarray:
        """Draws between two bounds. Those of a gamma prior on a precision are SDs."""
        if self.family == "gamma_precision":
            return random.gamma(self.values[0], 1 / self.values[1], count).clip(LEAST_PRECISION) ** -0.5
        freedom, location, scale = self.as_t()
        least, most = stdtr(freedom, (location - np.array([high, low])) / scale)
        return location - scale * stdtrit(freedom, least + (most - least) * random.random(count))


class StandardT(NamedTuple):
    """Numbers x such that whitening @ x + offset are independent standard t."""

    whitening: Tensor  # (rows, k)
    offset: Tensor  # (rows,)
    freedom: Tensor  # (rows,)

    @classmethod
    def normal(cls, covariance: Tensor) -> StandardT:
        """A normal about zero."""
        zeros = covariance.new_zeros(len(covariance))
        return cls(torch.linalg.cholesky(covariance).inverse(), zeros, zeros + NORMAL_FREEDOM)

    @classmethod
    def chosen(cls, choices: Sequence[Choice | None], basis: Tensor | None = None) -> StandardT:
        """The user's priors on those of `basis @ x` that have one."""
        given = [index for index, choice in enumerate(choices) if choice]
        basis = torch.eye(len(choices), dtype=torch.float64) if basis is None else basis
        freedom, location, scale = basis.new_tensor([each.as_t() for each in choices if each]).reshape(-1, 3).T
        return cls(basis[given] / scale[:, None], -location / scale, freedom)

    @classmethod
    def linear(
        cls, choices: Sequence[Choice | None], basis: Tensor, origin: Tensor, centre: Tensor, sd: Tensor
    ) -> StandardT:
        """For working coefficients x, where the user's are `origin + basis @ x`.

        Coefficients without a prior of their own keep the default, Normal(centre, sd), conditional on the rest.
        """
        given, shifted = cls.chosen(choices, basis), cls.chosen(choices).whitening @ origin
        others = torch.linalg.qr((given.whitening * sd).T, mode="complete").Q.T[len(given.offset) :] / sd
        return cls(
            torch.cat([given.whitening, others]),
            torch.cat([given.offset + shifted, -others @ centre]),
            torch.cat([given.freedom, basis.new_full([len(others)], NORMAL_FREEDOM)]),
        )

    @classmethod
    def join(cls, parts: Sequence[StandardT]) -> StandardT:
        """Of all their numbers in turn."""
        whitening, offset, freedom = zip(*parts, strict=True)
        return cls(torch.block_diag(*whitening), torch.cat(offset), torch.cat(freedom))

    def log_density(self, values: Tensor) -> Tensor:
        """Of (chains, k), up to a constant."""
        standard = torch.addmm(self.offset, values, self.whitening.T)
        return (standard.square() / self.freedom).log1p() @ (-0.5 * (self.freedom + 1))

    def log_density_through(self, values: Tensor, log_slopes: Tensor) -> Tensor:
        """That of the free numbers behind `values`, whose slopes in those have these logs. For `chosen`."""
        return self.log_density(values) + log_slopes @ self.whitening.sign().sum(0)

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        """(count, k)."""
        standard = torch.from_numpy(random.standard_t(self.freedom.numpy(), (count, len(self.freedom))))
        return torch.linalg.solve(self.whitening, (standard - self.offset).T).T


def draw_lkj(eta: float, size: int, count: int, random: np.random.Generator) -> np.ndarray:
    """Cholesky factors. The correlations of a Wishart matrix with 2 eta + size - 1 degrees of freedom are LKJ(eta)."""
    rows = draw_wishart(2 * eta + size - 1, size, count, random)
    return rows / np.linalg.norm(rows, axis=2, keepdims=True)


def draw_wishart(freedom: float, size: int, count: int, random: np.random.Generator) -> np.ndarray:
    """Cholesky factors (count, size, size) of Wishart(freedom, I) matrices, by Bartlett's decomposition."""
    diagonal = np.sqrt(random.chisquare(freedom - np.arange(size), (count, size)).clip(LEAST_PRECISION))
    return np.tril(random.standard_normal((count, size, size)), -1) + diagonal[:, None] * np.eye(size)
