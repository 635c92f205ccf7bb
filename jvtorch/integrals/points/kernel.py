"""The two functions of the points that are compiled: each subject's estimate, and their gradient."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.integrals.kernel import AXES, spell_axes
from jvtorch.integrals.points.integrand import PointIntegrand, Sites
from jvtorch.integrals.points.model import Padded, PointCoefficients, PointsKind, VisitTerms
from jvtorch.markers.series import PaddedRows
from jvtorch.runtime.compiled import Function, compile_function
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
    PointCoefficients: {"reached": "cp", "log_variance": "c.", "factor": "c..", "noise": "c.", "slopes": "ct"}
    | {
        "between": "c.",
        "residual": "c.",
        "shift": "c.e",
        "outcome": "c.z",
        "bent": "c.",
        "ancillary": "c.",
        "centre": "c.",
    },
    Chains: {"shifts": "c.n", "shares": "cn"},
    Sites: {"precision": "..n", "pull": ".n"},
    Placing: {"lattice": ".k"},
    Padded: {"projection": ".mn", "variance_projection": ".mn", "shifts": "..n"},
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


def compiled(
    function: Function, arguments: tuple[Chains, Padded, Placing, PointsKind], announce: Callable[[], None]
) -> Function:
    """Either of those, compiled for this kind and precision."""
    return compile_function(function, arguments, spell_axes(arguments, POINT_AXES), announce)
