"""The compiled kernel against the eager one, for each family and structure."""

import pytest
import torch
from helpers import encode

from jvtorch.examples import CASES, cohort
from jvtorch.fitting.preparing import prepare
from jvtorch.integrals.kernel import kernel, kernel_for
from jvtorch.integrals.quadrature import stretched_rule

SHIFTED = {"marker": "y ~ t + end", "outcome": "w ~ level + log_variance + z", "effect_covariates": "z + years"}
MODELS = {name: (name, {}) for name in CASES if name not in ("binary", "survival", "unstructured", "least_squares")}
MODELS |= {"cloglog": ("binary", {"family": "cloglog"})}
MODELS = {name: pytest.param(*each, id=name, marks=pytest.mark.slow) for name, each in MODELS.items()}
MODELS["shifted"] = pytest.param("poisson", SHIFTED | {"random": "1"}, id="a count, with a missing effect covariate")


@pytest.mark.parametrize(("case", "changes"), MODELS.values())
def test_compiled_equals_eager(case, changes):
    visits = cohort(case, 77)
    visits["years"] = visits["years"].mask(visits["id"] % 6 == 0)
    blueprint, integrator, start = prepare(*encode(CASES[case].model.replace(**changes), visits))
    population = blueprint.joint.constrain(start + 0.3 * torch.arange(3 * len(start)).view(3, -1).sin())[0]
    subjects, rule = integrator.subjects.ready(torch.float32), stretched_rule(11, 2, torch.float32)
    arguments = integrator.model.coefficients(population), subjects, rule, integrator.model.kind()
    found = kernel_for(arguments).load(lambda: None)(*arguments)
    torch.testing.assert_close(list(found), list(kernel(*arguments)), rtol=1e-4, atol=1e-3)
