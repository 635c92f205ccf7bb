"""Whether the visits can show a subject's own variance at all."""

import torch

from jvtorch.data.cohort import Cohort
from jvtorch.errors import InputError
from jvtorch.formulas.specification import Specification
from jvtorch.markers.series import pad


def require_variance(model: Specification, cohort: Cohort) -> None:
    """Refuse a variance for each subject if every subject's own curve passes through all its visits."""
    counts = cohort.counts
    if not model.random_variance or counts.max() > max(1, cohort.random.shape[1]):
        return
    if counts.max() == 1:
        raise InputError(
            f"Every subject has one visit that can be used, so none shows a variance. Check that {model.subject!r} "
            "names the subject and not the row, and that there is a row per visit; jv.from_wide() reshapes a table "
            "with a column per visit."
        )
    if (torch.linalg.matrix_rank(pad(cohort.random, counts.cumsum(0) - counts, counts)[0]) == counts).all():
        raise InputError(
            f"No subject has more than {int(counts.max())} visits, which random={model.random!r} fits exactly, so "
            "none shows a variance. Use fewer random terms, such as random='1'."
        )
