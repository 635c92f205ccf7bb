"""Whether a rival removes an effect, allowing for the power that it costs."""

import math

from jvtorch.analysis.variability import Effect
from jvtorch.fitting.wald import NORMAL_QUANTILE

HOLDS, WIDER, REMOVES, FAILED = "holds", "less certain", "removes it", "failed"
BEYOND_CHANCE, LEAST_NOISE = 2.3, 0.3  # SDs of the shift; and the least that SD can be, in the original's
SOME, MOST = 1 / 3, 2 / 3  # of the effect


def verdict(original: Effect, rival: Effect) -> str:
    """Two fits to one cohort differ by about the root of the difference of their variances (Hausman 1978).

    A rival removes the effect if it takes away more than that can explain, and either most of the effect, or some of
    it and its clarity.
    """
    before, after = ((each.high - each.low) / (2 * NORMAL_QUANTILE) for each in (original, rival))
    lost = (original.estimate - rival.estimate) * math.copysign(1, original.estimate)
    is_real = lost > BEYOND_CHANCE * math.sqrt(max(after**2 - before**2, (LEAST_NOISE * before) ** 2))
    is_clear = rival.is_clear and rival.estimate * original.estimate > 0
    if is_real and lost > (MOST if is_clear else SOME) * abs(original.estimate):
        return REMOVES
    return HOLDS if is_clear else WIDER
