"""Whether a run is compiled. Compiled and plain runs round differently, so the choice is made once and recorded.

A likelihood's `compile_from` is the least work, in subjects of a plain model, for which it takes its kernel. Zero
adds the `Surround`.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from jvtorch.density.posterior import Density
from jvtorch.density.surround import Surround
from jvtorch.errors import first_line
from jvtorch.fitting.options import Options
from jvtorch.integrals.chunks import COMPILING, warn_uncompiled
from jvtorch.integrals.shards import own_shard
from jvtorch.runtime.background import build_later

COMPILE_FROM = {"hmc": 20, "svi": 750, "ml": 20_000}  # from here on a kernel is worth having
PAYS_FROM = {"hmc": 4000, "svi": 150_000, "ml": 80_000}  # and here it repays its compiling within one fit
PAYS_BY_POINTS = {"hmc": 4000, "svi": 20_000, "ml": 40_000}
MOST_SURROUNDED = 10_000  # subjects: with more, their own kernel takes nearly all the time


class Choice(NamedTuple):
    """How a run compiles."""

    compile_from: float
    is_open: bool = False  # whether a `Surround` is taken from the cache, or else left to the background


def asked_for(options: Options) -> Choice:
    """Before a look at the cache."""
    if options.compile is None:
        return Choice(COMPILE_FROM[options.method])
    return Choice(math.inf if not options.compile else 0 if options.compile is True else options.compile)


def as_option(compile_from: float) -> bool | int:
    """The `compile` that asks for it."""
    return compile_from == 0 if compile_from in (0, math.inf) else int(compile_from)


def settle_compiling(posterior: Density, position: Tensor, method: str) -> Choice:
    """The default: kernels that would not repay the wait are left to the background."""
    likelihood = posterior.likelihood
    if not likelihood.compiled:
        return Choice(likelihood.compile_from)
    coefficients: Any = likelihood.model.coefficients(posterior.joint.constrain(position[None])[0])
    missing = [each for each in own_shard(likelihood.chunks).kernels(coefficients) if not each.path.exists()]
    failure = next(filter(None, (each.failure for each in missing)), None)
    if missing:
        pays_from = (PAYS_BY_POINTS if likelihood.rule.by_points else PAYS_FROM)[method]
        likelihood.compile_from = math.inf if failure else pays_from
        likelihood.use_rule(likelihood.rule)
    if failure:
        warn_uncompiled(failure)
    elif likelihood.compiled:
        likelihood.compile_from = int(method == "hmc" and _gains_by_surround(posterior))
    else:
        build_later(missing)
    return Choice(likelihood.compile_from, not failure)


def _gains_by_surround(posterior: Density) -> bool:
    return posterior.device.type == "cpu" and posterior.size <= MOST_SURROUNDED


def settle_surround(posterior: Density, position: Tensor, is_open: bool) -> None:
    """Compile the rest of HMC's density for positions (chains, dimension), if that is asked for or cached."""
    likelihood = posterior.likelihood
    if not _gains_by_surround(posterior) or not (is_open or (likelihood.compiled and likelihood.compile_from == 0)):
        return
    try:
        surround = Surround(posterior.assemble, likelihood.model.coefficients, position)
        if is_open and not (likelihood.compiled and surround.kernel.path.exists()):
            if surround.kernel.failure is None:
                build_later([surround.kernel])
            return
        surround.load(lambda: likelihood.chunks.announce(COMPILING))
    except Exception as error:  # torch has no common type for a missing or failing compiler
        likelihood.compile_from = max(1, likelihood.compile_from)
        warn_uncompiled(first_line(error))
    else:
        posterior.surround, likelihood.compile_from = surround, 0
