"""Coefficients that an outcome leaves out, and whose effect its variability term may then take over."""

import torch

from jvtorch.analysis.variability import read_latents
from jvtorch.fitting.result import Result
from jvtorch.formulas.terms import VARIANCE_NAMES

STRONG, LEAST_LEFT = 0.4, 0.15  # a correlation; and that given the coefficients that the outcome does have


def left_out_coefficients(result: Result) -> list[tuple[str, str, str, float]]:
    """The outcome's prefix, its variability term, the coefficient, and that one's correlation with the log variance."""
    model, found = result.blueprint.encoding.model, []
    for place, outcome in enumerate(model.outcomes):
        read = read_latents(model, place)
        for index, prefix in enumerate(model.markers):
            own = {name: word for name, marker, word in read if marker == index}
            term = next((name for name, word in own.items() if word in VARIANCE_NAMES), None)
            if term and not {"value", "average"} & set(own.values()):  # those two hold every coefficient
                held = [name for name, word in own.items() if word not in VARIANCE_NAMES]
                found += [(outcome, term, *each) for each in _correlated(result, index, prefix, held)]
    return found


def _correlated(result: Result, index: int, prefix: str, held: list[str]) -> list[tuple[str, float]]:
    latents, layout = result.blueprint.joint.layout.latents, result.blueprint.joint.markers[index].layout
    if not layout.random_variance:
        return []
    sd = result.spread.covariance.diagonal().sqrt().clamp(min=1e-150)
    plain, given = result.spread.covariance / sd.outer(sd), [latents[name].place for name in held]
    left = plain - plain[:, given] @ torch.linalg.pinv(plain[given][:, given], rtol=1e-9) @ plain[given]
    u, found = latents[f"{prefix}log_variance"].place, []
    for name in (prefix + name for name in layout.names[layout.coefficients]):
        b = latents[name].place
        partial = abs(float(left[u, b] / (left[u, u] * left[b, b]).sqrt())) if left[b, b] > 1e-6 else 0.0
        if partial > LEAST_LEFT and max(partial, abs(float(plain[u, b]))) > STRONG:
            found.append((name, float(plain[u, b])))
    return found
