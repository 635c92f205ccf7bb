"""The scale that a fit learned for its marker."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from jvtorch.analysis.analysed import Analysed
from jvtorch.analysis.marker_scale import marker_curve
from jvtorch.report.names import Names
from jvtorch.report.style import BLUE, GREY, INK, name_axes, panels


def transform(fit: Analysed, *, marker: str | None = None, labels: Mapping[str, str] | None = None) -> Figure:
    """The learned transform, or a rating scale's cutpoints, with 95% intervals, beside the line of no change."""
    learned = [prefix[:-1] for prefix, each in fit.result.markers.items() if each.blueprint.joint.curve]
    names = Names(fit.result.blueprint.encoding, labels, marker or next(iter(learned), None))
    own = fit.result.markers[names.marker_prefix]
    curve, table = own.blueprint.joint.curve, marker_curve(own)
    assert curve is not None
    figure, (axis,) = panels(1, size=(4.6, 3.6))
    middle, low, high = table.to_numpy().T
    axis.plot(table.index, table.index, color=GREY, linestyle="--", linewidth=1, label="no change")
    if curve.has_intervals:
        axis.errorbar(
            table.index, middle, (middle - low, high - middle), fmt="o", color=BLUE, markersize=4, label="cutpoint"
        )
    else:
        axis.fill_between(table.index, low, high, color=BLUE, alpha=0.2, linewidth=0)
        axis.plot(table.index, middle, color=BLUE, label="transform")
        axis.vlines(curve.knots, 0, 0.03, transform=axis.get_xaxis_transform(), color=INK, linewidth=0.8)
    anchors = [curve.knots[place] for place in curve.anchors]
    axis.plot(anchors, anchors, "o", color=INK, markersize=5, zorder=3, label="fixed")
    axis.legend(fontsize=7, frameon=False)
    name_axes(axis, f"{names.marker}, as recorded", "on the model's scale", "The marker's learned scale")
    return figure
