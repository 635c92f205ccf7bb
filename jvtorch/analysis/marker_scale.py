"""The curve from the marker as recorded to the scale on which it is modelled."""

import numpy as np
import pandas as pd
import torch

from jvtorch.analysis.parts import by_part
from jvtorch.errors import InputError
from jvtorch.fitting.result import Result

CURVE_POINTS = 100


def transform_curve(result: Result) -> pd.DataFrame:
    """See `Fit.transform_curve`."""
    curves = {prefix: marker_curve(each) for prefix, each in result.markers.items() if each.blueprint.joint.curve}
    return by_part(curves, "marker") if curves else marker_curve(next(iter(result.markers.values())))


def marker_curve(result: Result) -> pd.DataFrame:
    """Of one marker."""
    if (curve := result.blueprint.joint.curve) is None:
        raise InputError("This model takes the marker as it is. transform='spline' would learn a curve.")
    grid = np.union1d(
        curve.knots, [] if curve.has_intervals else np.linspace(curve.knots[0], curve.knots[-1], CURVE_POINTS)
    )
    draws = curve.at(torch.from_numpy(grid), curve.slopes(result.population())).numpy()
    index = pd.Index(grid, name=result.blueprint.encoding.marker.names[0])
    return pd.DataFrame(np.quantile(draws, [0.5, 0.025, 0.975], axis=0).T, index, ["transformed", "2.5%", "97.5%"])
