"""The likelihood of a chunk of subjects with its gradient: the one function that is compiled."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from jvtorch.effects.traits import Traits
from jvtorch.integrals.collapsed_model import Coefficients, IntegrandKind, Subjects
from jvtorch.integrals.integrand import Integrand
from jvtorch.integrals.quadrature import Rule
from jvtorch.markers.series import PaddedRows, Triangles, Weights
from jvtorch.runtime.compiled import Kernel
from jvtorch.runtime.tensors import list_tensors, map_tensors

# Chains, subjects, nodes, visits and the sizes of the designs may vary without a new compilation.
AXES: dict[type, dict[str, str]] = {
    Coefficients: {"log_variance": "c", "covariance": "c..", "outcome": "c.z", "ancillary": "c.", "bent": "c."}
    | {"shift": "c.e"},
    Traits: {"scores": "en", "doubt": "dn", "level_fixed": "pn", "level_random": ".n", "doubts": "dee"}
    | {"level_visits": "j.n"},
    Weights: {"reached": "cp", "within": "cr", "variance": "cs", "residual": "c."},
    Subjects: {"visits": "n", "floor": "n", "outcome": ".n", "has_outcome": "n", "covariates": "zn"},
    Triangles: {"random": "..n", "reached": "p.n", "leftover": "rmn"},
    PaddedRows: {"random": ".mn", "fixed": "pmn", "mask": "mn", "spans": ".n", "variance": "smn", "gaps": "mn"},
    Rule: {"points": "k", "log_weights": "k"},
}
POINT_AXES = {"inner": "i", "rule": "j"}  # the first axis of the rules in g and in b


def kernel(coefficients: Coefficients, subjects: Subjects, rule: Rule, kind: IntegrandKind) -> Sequence[Tensor]:
    """The log likelihood (chains,), then its gradient in each tensor of the coefficients."""
    with torch.enable_grad():
        leaves = map_tensors(lambda tensor: tensor.detach().requires_grad_(), coefficients)
        value = Integrand(kind, leaves, subjects).log_likelihood(rule.place).sum(1)
        return value.detach(), *torch.autograd.grad(value.sum(), list_tensors(leaves), materialize_grads=True)


def kernel_for(arguments: tuple[Coefficients, Subjects, Rule, IntegrandKind]) -> Kernel:
    """`kernel`, to be compiled for this kind, precision, number of random terms and number of placement steps."""
    return Kernel.of(kernel, arguments, spell_axes(arguments, AXES))


def spell_axes(record: Any, table: dict[type, dict[str, str]], letter: str = "") -> list[str]:
    """For `Kernel.of`. A tensor that the table lacks has a fixed shape."""
    words = []
    for name, field in zip(getattr(record, "_fields", repeat("")), record, strict=False):
        if isinstance(field, Tensor):
            words.append(table.get(type(record), {}).get(name, letter.ljust(field.dim(), ".")))
        elif isinstance(field, tuple):
            words += spell_axes(field, table, POINT_AXES.get(name, ""))
    return words
