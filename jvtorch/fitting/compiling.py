"""Whether a run is compiled. Compiled and plain runs round differently, so the choice is made once and recorded."""

import math

from torch import Tensor

from jvtorch.density.posterior import Density
from jvtorch.fitting.options import Options
from jvtorch.integrals.chunks import warn_uncompiled
from jvtorch.integrals.shards import own_shard
from jvtorch.runtime.background import build_later

# Work, in subjects of a plain model: from here on a kernel is worth having...
COMPILE_FROM = {"hmc": 750, "svi": 2000, "ml": 20_000}
# ...and from here on it repays its own compiling within one fit.
PAYS_FROM = {"hmc": 4000, "svi": 150_000, "ml": 80_000}
PAYS_BY_POINTS = {"hmc": 2000, "svi": 20_000, "ml": 40_000}


def least_work(options: Options) -> float:
    """From which a run is compiled, if it need not wait for the kernel."""
    if options.compile is None:
        return COMPILE_FROM[options.method]
    return math.inf if options.compile is False else 0 if options.compile is True else options.compile


def settle_compiling(posterior: Density, position: Tensor, options: Options) -> bool | int:
    """Leave kernels that would not repay the wait to the background. Returns the `compile` that repeats the run."""
    likelihood = posterior.likelihood
    if options.compile is None and likelihood.compiled:
        coefficients = likelihood.model.coefficients(posterior.joint.constrain(position[None])[0])
        missing = [each for each in own_shard(likelihood.chunks).kernels(coefficients) if not each.path.exists()]
        if missing:
            failure = next(filter(None, (each.failure for each in missing)), None)
            pays_from = (PAYS_BY_POINTS if likelihood.rule.by_points else PAYS_FROM)[options.method]
            likelihood.compile_from = math.inf if failure else pays_from
            likelihood.use_rule(likelihood.rule)
            if failure:
                warn_uncompiled(failure)
            elif not likelihood.compiled:
                build_later(missing)
    if likelihood.compiled:
        likelihood.compile_from = 0
    return as_option(likelihood.compile_from)


def as_option(work: float) -> bool | int:
    """Undo `least_work`."""
    return work == 0 if work in (0, math.inf) else int(work)
