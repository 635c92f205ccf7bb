"""The likelihood of a chunk of subjects with its gradient: the one function that is compiled."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from jvtorch.density.compiled import Function, compile_function
from jvtorch.density.integral import Coefficients, Form, Integrand
from jvtorch.density.quadrature import Rule
from jvtorch.density.reduction import Subjects

# Chains, subjects, nodes and the sizes of the designs may vary without a new compilation.
AXES = (
    *("c", "c..", "cp", "cr", "c.z"),  # Coefficients
    *("..n", "p.n", "rmn", "n", "n", "n", "n", "zn"),  # Subjects
    *("k", "k"),  # Rule
)


def kernel(coefficients: Coefficients, subjects: Subjects, rule: Rule, form: Form) -> Sequence[Tensor]:
    """The log likelihood (chains,), then its gradient in each of the coefficients."""
    with torch.enable_grad():
        leaves = Coefficients(*(tensor.detach().requires_grad_() for tensor in coefficients))
        integrand = Integrand(form, leaves, subjects)
        value = integrand.integrate(*rule.place(integrand)).sum(1)
        return value.detach(), *torch.autograd.grad(value.sum(), leaves, materialize_grads=True)


def compiled_kernel(
    coefficients: Coefficients, subjects: Subjects, rule: Rule, form: Form, announce: Callable[[], None]
) -> Function:
    """`kernel`, compiled for this form, precision, number of random terms and number of placement steps."""
    return compile_function(kernel, (coefficients, subjects, rule, form), AXES, announce)
