"""The distributions of the marker's residuals, by the name that `distribution` takes."""

from jvtorch.markers.base import MarkerDistribution
from jvtorch.markers.contaminated import ContaminatedMarker
from jvtorch.markers.normal import NormalMarker
from jvtorch.markers.student_t import StudentMarker

DISTRIBUTIONS: dict[str, type[MarkerDistribution]] = {
    "normal": NormalMarker,
    "student_t": StudentMarker,
    "contaminated": ContaminatedMarker,
    "ordinal": NormalMarker,  # seen through a `RatingScale`
}
