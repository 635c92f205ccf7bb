"""What figures and sentences call a model's markers, outcomes and predictors."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from jvtorch.analysis.parts import choose_prefix
from jvtorch.data.cohort import Cohort
from jvtorch.data.composite import AnyCohort, AnyEncoding
from jvtorch.formulas.terms import COURSE
from jvtorch.parameters.prefixes import split_prefix


class Names:
    """Axis labels for one marker and one outcome, by default the first.

    `labels` gives columns, or any of the model's names, as the user wants them shown.
    """

    def __init__(
        self,
        whole: AnyEncoding,
        labels: Mapping[str, str] | None,
        marker: str | None = None,
        outcome: str | None = None,
    ) -> None:
        self.whole, self.labels = whole, dict(labels or {})
        self.marker_prefix = choose_prefix(whole.model.markers, marker, "marker")
        self.outcome_prefix = choose_prefix(whole.model.outcomes, outcome, "outcome")
        self.encoding = encoding = dict(zip(whole.model.markers, whole.markers, strict=True))[self.marker_prefix]
        self.of_outcome = dict(zip(whole.model.outcomes, whole.outcomes, strict=True)).get(
            self.outcome_prefix, encoding
        )
        self.marker = self.of(encoding.model.marker_response.text)
        words = (
            "transformed " if encoding.model.transform else "underlying " * (encoding.model.distribution == "ordinal")
        )
        self.modelled = words + self.marker
        self.time = self.of(encoding.time) if encoding.time else "no order without `time`"
        response, self.levels = self.of_outcome.model.outcome_response, self.of_outcome.outcome_levels
        self.outcome = self.of(self.outcome_prefix[:-1] or response.text) if response else ""
        if self.of_outcome.model.interval and not self.outcome_prefix:
            self.outcome = self.labels.get(self.of_outcome.model.interval[1], "the event")
        self.family, is_event = self.of_outcome.model.family_type, len(self.levels) == 2
        is_named = (
            self.outcome_prefix
            or self.of_outcome.model.interval
            or (response and response.text in self.labels)
            or (self.of_outcome.outcome and self.of_outcome.outcome.response)
        )
        self._is_bare = bool(is_named) and self.levels == ("0", "1")
        self.event = self.group(1) if is_event else self.outcome

    def cohort(self, whole: AnyCohort) -> Cohort:
        """The marker's, with the outcome's observations."""
        marker = dict(zip(self.whole.model.markers, whole.markers, strict=True))[self.marker_prefix]
        outcome = dict(zip(self.whole.model.outcomes, whole.outcomes, strict=True)).get(self.outcome_prefix, marker)
        return replace(marker, observations=outcome.observations)

    def of(self, name: str) -> str:
        """The label of a column, or an expression with the labels of its columns in it."""
        known = sorted((key for key in self.labels if isinstance(key, str) and key), key=len, reverse=True)
        pattern = rf"(?<![\w.])`?({'|'.join(map(re.escape, known))})`?(?![\w.(])"
        shown = re.sub(pattern, lambda match: str(self.labels[match[1]]), name) if known else name
        return shown[2:-1] if re.fullmatch(r"I\(.*\)", name) and name not in self.labels else shown

    def group(self, outcome: float) -> str:
        """The subjects with an outcome, as `Cohort.outcome` has it."""
        if self.of_outcome.outcome is None:
            return "all subjects"
        if math.isnan(outcome):
            return f"{self.outcome} unknown"
        if self._is_bare:
            return self.outcome if outcome else f"without {self.outcome}"
        levels = self.levels
        return f"{self.outcome} = {levels[int(outcome)] if levels else format(outcome, '.4g')}"

    def _course(self, function: str, marker: str) -> str:
        modelled = Names(self.whole, self.labels, marker).modelled
        return {"value": "current", "slope": "slope of", "average": "average", "sd": "current SD of"}[
            function
        ] + f" {modelled}"

    def predictor(self, name: str) -> str:
        """A covariate's label, or a subject's own effect with its units."""
        prefix, own = split_prefix(name)
        if prefix in self.whole.model.markers and prefix != self.marker_prefix:
            return Names(self.whole, self.labels, prefix[:-1]).predictor(name)
        slopes = [column for column in self.encoding.random.names if column != "Intercept"]
        marker, spread = self.modelled, "scale" if self.encoding.model.distribution == "student_t" else "SD"
        meanings = {
            f"b{index}": f"b{index}: {marker} per unit of {self.of(each)}" for index, each in enumerate(slopes, 1)
        }
        for index, each in enumerate(self.encoding.own_variance.names if self.encoding.own_variance else [], 1):
            meanings[f"u{index}"] = f"u{index}: log variance per unit of {self.of(each)}"
        if course := COURSE.fullmatch(name):
            return self.labels.get(name) or self._course(course[1], course[2])
        meanings |= {
            "b0": f"b0: intercept of {marker}",
            "level": f"level: mean of {marker}",
            "variance": f"variance of {marker}, in its units squared",
            "sd": f"{spread} of {marker}",
            "log_variance": f"log variance of {marker}",
        }
        return self.labels.get(name) or meanings.get(own) or self.of(name)
