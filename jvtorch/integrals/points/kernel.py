"""The two functions of the points that are compiled: each subject's estimate, and their gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.integrals.kernel import AXES, spell_axes
from jvtorch.integrals.points.integrand import PointIntegrand, Sites
from jvtorch.integrals.points.model import MarkerWeights, OutcomeWeights, PointCoefficients, PointsKind
from jvtorch.integrals.points.subjects import (
    CourseRows,
    HazardRows,
    OutcomeSubjects,
    Padded,
    PaddedMarker,
    Stretch,
    VisitTerms,
)
from jvtorch.markers.series import PaddedRows
from jvtorch.runtime.compiled import LENGTH_AXES, Function, Kernel
from jvtorch.runtime.tensors import list_tensors, map_tensors


class Chains(NamedTuple):
    """All that differs between the chains of a call."""

    coefficients: PointCoefficients
    shifts: Tensor  # (chains, d, subjects)
    shares: Tensor  # (chains, subjects): how much of each subject's estimate these points hold


class Placing(NamedTuple):
    """All else that places the points."""

    sites: Sites
    lattice: Tensor  # (d + 1, points)


POINT_AXES = AXES | {
    PointCoefficients: {"factor": "c..", "shift": "c.e"},
    MarkerWeights: dict.fromkeys(MarkerWeights._fields, "c.") | {"reached": "cp", "slopes": "ct"},
    OutcomeWeights: {"rows": "c.z", "ancillary": "c."},
    OutcomeSubjects: {"observed": ".n", "known": "n", "covariates": "zn"},
    CourseRows: dict.fromkeys(CourseRows._fields, ".mn"),
    HazardRows: dict.fromkeys(HazardRows._fields, ".mn"),
    Stretch: {"log_weight": "mn"},
    Chains: {"shifts": "c.n", "shares": "cn"},
    Sites: {"precision": "..n", "pull": ".n"},
    Placing: {"lattice": ".k"},
    Padded: {"shifts": "..n"},
    PaddedMarker: {"visits": "n", "floor": "n", "projection": ".mn", "variance_projection": ".mn"},
    VisitTerms: {"own_variance": ".mn", "between": ".mn", "side": "mn", "bend": "tmn", "extent": "tmn"},
    PointsKind: {"entry": ".i"},
    PaddedRows: AXES[PaddedRows] | {"variance": ".mn"},
}


def estimates(chains: Chains, subjects: Padded, placing: Placing, kind: PointsKind) -> Sequence[Tensor]:
    """`PointIntegrand.log_total`."""
    return [PointIntegrand(kind, chains.coefficients, subjects).log_total(*placing, chains.shifts.transpose(0, 1))]


def gradients(chains: Chains, subjects: Padded, placing: Placing, kind: PointsKind) -> Sequence[Tensor]:
    """The sum of the `estimates` by their shares (chains,), then its gradient in each tensor of the coefficients."""
    with torch.enable_grad():
        leaves = map_tensors(lambda tensor: tensor.detach().requires_grad_(), chains.coefficients)
        value = (estimates(chains._replace(coefficients=leaves), subjects, placing, kind)[0] * chains.shares).sum(1)
        return value.detach(), *torch.autograd.grad(value.sum(), list_tensors(leaves), materialize_grads=True)


def kernel_for(function: Function, arguments: tuple[Chains, Padded, Placing, PointsKind]) -> Kernel:
    """Either of those, to be compiled for this kind and precision."""
    return Kernel.of(function, arguments, _spelled(*arguments))


def _spelled(chains: Chains, subjects: Padded, placing: Placing, kind: PointsKind) -> list[str]:
    """Each marker and stretch has a length of its own. Among several parts, the designs' sizes are fixed."""
    words, lengths = spell_axes(chains, POINT_AXES), iter(LENGTH_AXES)
    parts: list[tuple[tuple, str]] = [(each, next(lengths)) for each in (*subjects.markers, subjects.outcomes)]
    for end, *others in subjects.follow_ups:
        parts += [((end,), "."), *(((each,), next(lengths)) for each in others)]
    for part, length in parts:
        words += [word.replace("m", length) for word in spell_axes(part, POINT_AXES)]
    words += spell_axes((subjects._replace(markers=(), outcomes=(), follow_ups=()), placing, kind), POINT_AXES)
    is_plain = len(kind.markers) == 1 and len(kind.outcomes) <= 1 and not kind.competing
    return words if is_plain else [word.translate(str.maketrans("ptzj", "....")) for word in words]
