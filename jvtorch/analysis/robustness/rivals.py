"""The rival explanations. Each changes the model for one marker whose variability is in question, if it applies."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from jvtorch.analysis.least_squares import SubjectRegression
from jvtorch.analysis.occasions import Occasions
from jvtorch.analysis.robustness.editing import Variant
from jvtorch.analysis.variability import read_latents, variability_terms
from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.data.composite import AnyCohort, competing_places
from jvtorch.fitting.covariance_design import LEAST_GAP
from jvtorch.fitting.result import Result
from jvtorch.formulas.composite import Model
from jvtorch.formulas.terms import variables

ENOUGH_SHARE = 0.25  # of the subjects must have a visit to spare
LEAST_PILE, LEAST_PILED = 0.02, 10  # of the visits, at an end of the scale
LEAST_LEAVING, LEAST_LEFT = 0.05, 20  # subjects
FEW_RATINGS, MOST_DEGREE, PRIOR_WIDTH = 12, 3, 2.0
CLEAR_BENDS = 3.0  # the z score from which subjects are taken to bend each in their own way
LEFT_EARLY = "left early"


class Suspect(NamedTuple):
    """A marker whose variability is in question."""

    result: Result
    everyone: AnyCohort
    place: int

    @property
    def model(self) -> Model:
        """The whole model."""
        return self.result.blueprint.encoding.model

    @property
    def encoding(self) -> Encoding:
        """The marker's."""
        return self.result.blueprint.encoding.markers[self.place]

    @property
    def cohort(self) -> Cohort:
        """The marker's."""
        return self.everyone.markers[self.place]

    @property
    def prefix(self) -> str:
        """Of its effects' names."""
        return [*self.model.markers][self.place]

    @property
    def coefficients(self) -> list[str]:
        """b0, b1, ..."""
        layout = self.result.blueprint.joint.markers[self.place].layout
        return layout.names[layout.coefficients]

    @property
    def outcomes(self) -> dict[int, set[str]]:
        """Those that have its variability, with all that they read of it."""
        places = [place for place, term in variability_terms(self.model) if term.marker == self.place]
        return {at: {each.word for each in read_latents(self.model, at) if each.marker == self.place} for at in places}

    def course(self, function: str) -> str:
        """Such as `value(bili)`."""
        return f"{function}({self.prefix[:-1] or f'`{self.encoding.model.marker_response.variables[0]}`'})"

    def can_spare(self, visits: int) -> bool:
        """Whether enough subjects would still show a variance with so many fewer."""
        return bool((self.cohort.counts > len(self.coefficients) + visits).double().mean() >= ENOUGH_SHARE)

    def lacking(self, read: set[str]) -> list[str]:
        """The coefficients that an outcome would need in order to have them all."""
        missing = [name for name in self.coefficients if name not in read]
        return [self.prefix + name for name in missing["level" in read or "value" in read or "average" in read :]]

    def marker_with(self, variant: Variant, **changes: object) -> Variant:
        """With other options for it."""
        return variant.with_own("marker", self.place, **changes).with_free_knots(self.model)


def level_curve(variant: Variant, suspect: Suspect) -> Variant:
    """A U-shaped risk in the level can pass for variability, where the two are correlated."""
    for place, read in suspect.outcomes.items() if suspect.coefficients else ():
        name = suspect.course("value") if "value" in read else f"{suspect.prefix}level"
        factors = [each for term in [*suspect.model.outcomes.values()][place].outcome_terms for each in term]
        if not any(each.function and each.variables == [name.replace("`", "")] for each in factors):
            is_spanned = "level" in read or "value" in read or set(suspect.coefficients) <= read
            variant = variant.with_terms("outcome", place, "outcome", [name] * (not is_spanned) + [f"I({name} ** 2)"])
    return variant


def every_coefficient(variant: Variant, suspect: Suspect) -> Variant:
    """The variance may stand in for one that is left out."""
    for place, read in suspect.outcomes.items():
        if terms := suspect.lacking(read):
            variant = variant.with_terms("outcome", place, "outcome", terms)
    return variant


def current_value(variant: Variant, suspect: Suspect) -> Variant:
    """Or for where the marker has got to."""
    time = suspect.model.time
    for place, read in suspect.outcomes.items() if time in variables(suspect.encoding.model.random_terms) else ():
        if [*suspect.model.outcomes.values()][place].has_follow_up and "value" not in read:
            variant = variant.with_terms("outcome", place, "outcome", [suspect.course("value")])
    return variant


def flexible_trend(variant: Variant, suspect: Suspect) -> Variant:
    """A bend that the trend lacks ends up in the residuals. If subjects differ in it, the outcome gets it too."""
    time, cohort = suspect.encoding.time, suspect.cohort
    if not time or "b0" not in suspect.coefficients or not suspect.can_spare(1):
        return variant
    times = torch.tensor(cohort.tables.visits[time].to_numpy())
    if times.isnan().any():
        return variant
    centre = float(f"{times.mean():.3g}")
    powers = {degree: ((times - centre) / times.std()) ** degree for degree in range(1, MOST_DEGREE + 1)}
    if (degree := next((each for each, column in powers.items() if not _spans(cohort.random, column)), 0)) == 0:
        return variant
    term = f"I((`{time}` - {centre}) ** {degree})"
    if not _spans(cohort.fixed, powers[degree]):
        variant = variant.with_terms("marker", suspect.place, "marker", [term]).with_free_knots(suspect.model)
    if _evidence_of_own(suspect, powers[degree]) < CLEAR_BENDS:  # a coefficient that nobody has cannot be estimated
        return variant
    for place, read in suspect.outcomes.items():
        if not {"value", "average"} & read:
            new = f"{suspect.prefix}b{len(suspect.coefficients)}"
            variant = variant.with_terms("outcome", place, "outcome", [*suspect.lacking(read), new])
    variant = variant.with_terms("marker", suspect.place, "random", [term]).with_more_effects()
    return variant.with_free_knots(suspect.model)


def _evidence_of_own(suspect: Suspect, column: torch.Tensor) -> float:
    """A z score for subjects' own coefficients of a further column.

    Without them, the share of a subject's residual squares that the column explains is beta, whatever its variance.
    """
    cohort, fixed = suspect.cohort, torch.column_stack([suspect.cohort.fixed, column])
    own = SubjectRegression(suspect.result.blueprint.markers[suspect.place], cohort)
    fitted = fixed @ torch.linalg.lstsq(fixed, cohort.marker[:, None], driver="gelsd").solution[:, 0]
    residual, bend = own.solve(cohort.marker - fitted)[1], own.solve(column)[1]
    together, squares, bends = own.total(torch.column_stack([residual * bend, residual.square(), bend.square()])).T
    shows = (own.freedom > 1) & (bends > 1e-9) & (squares > 1e-9 * squares.mean())
    freedom = own.freedom[shows].double()
    excess = (together.square() / (squares * bends))[shows] - 1 / freedom
    return float(excess.sum() / (2 * (freedom - 1) / (freedom.square() * (freedom + 2))).sum().sqrt().clamp(min=1e-9))


def _spans(design: torch.Tensor, column: torch.Tensor) -> bool:
    basis = torch.linalg.qr(design).Q
    return bool((column - basis @ (basis.T @ column)).norm() < 1e-6 * column.norm())


def without_last(count: int) -> Callable[[Variant, Suspect], Variant]:
    """The disease itself may move the visits just before the outcome."""

    def rival(variant: Variant, suspect: Suspect) -> Variant:
        if not suspect.encoding.time or not suspect.can_spare(count):
            return variant
        tables, name = suspect.cohort.tables, suspect.encoding.model.marker_response.variables[0]
        occasions = Occasions.of(tables, suspect.encoding.time)
        is_last = occasions.number >= np.bincount(occasions.owner)[occasions.owner] - count
        is_dropped = np.zeros(len(variant.visits), bool)
        is_dropped[tables.rows[occasions.visits[is_last[occasions.place]]]] = True
        return variant._replace(visits=variant.visits.assign(**{name: variant.visits[name].mask(is_dropped)}))

    return rival


def _piles(suspect: Suspect) -> list[float | None]:
    """The ends of the scale at which values pile up, in the column's units."""
    values = suspect.cohort.tables.visits[suspect.encoding.model.marker_response.variables[0]]
    counts = values.value_counts().sort_index()
    least = max(LEAST_PILED, LEAST_PILE * len(values))
    return [float(counts.index[end]) if counts.iloc[end] >= least else None for end in (0, -1)]


def _censored(variant: Variant, suspect: Suspect, **changes: object) -> Variant:
    """A range of values leaves no residual to carry over, so any serial correlation goes."""
    if any("inertia" in read for read in suspect.outcomes.values()):
        return variant
    priors = {
        key: text
        for key, text in variant.arguments["priors"].items()
        if "residual_corr" not in key and "inertia" not in key
    }
    return suspect.marker_with(variant.changed(priors=priors), residual="independent", random_inertia=False, **changes)


def floor_or_ceiling(variant: Variant, suspect: Suspect) -> Variant:
    """Subjects at an end of the scale cannot fluctuate."""
    model = suspect.encoding.model
    limits = [
        given if given is not None else pile
        for given, pile in zip(model.limits or [None] * 2, _piles(suspect), strict=True)
    ]
    if model.distribution == "ordinal" or limits == (model.limits or [None] * 2):
        return variant
    return _censored(variant, suspect, limits=limits)


def learned_transform(variant: Variant, suspect: Suspect) -> Variant:
    """Skew ties the variance to the level. A short scale learns its spacing as ratings."""
    model, values = suspect.encoding.model, len(suspect.cohort.marker.unique())
    if model.transform or model.distribution == "ordinal" or values < 3:
        return variant
    if values <= FEW_RATINGS:
        return _censored(variant, suspect, distribution="ordinal", limits=None)
    return suspect.marker_with(floor_or_ceiling(variant, suspect), transform="spline")


def heavy_tails(variant: Variant, suspect: Suspect) -> Variant:
    """A few wild values may carry the effect."""
    is_normal = suspect.encoding.model.distribution == "normal"
    return suspect.marker_with(variant, distribution="student_t") if is_normal else variant


def serial_correlation(variant: Variant, suspect: Suspect) -> Variant:
    """Residuals that carry over make a subject seem steadier."""
    model, time = suspect.encoding.model, suspect.encoding.time
    if model.residual != "independent" or model.limits or model.distribution == "ordinal" or model.time is False:
        return variant
    occasions = Occasions.of(suspect.cohort.tables, time)
    gaps = np.diff(occasions.time)[occasions.later - 1]
    if len(occasions.time) < len(suspect.cohort.marker) or np.median(gaps) < LEAST_GAP or not suspect.can_spare(1):
        return variant
    return suspect.marker_with(variant.changed(time=time), residual="ar1")


def related_effects(variant: Variant, suspect: Suspect) -> Variant:
    """A model that denies the variance's ties to the level and to the covariates credits it with their effects."""
    model, changes = suspect.encoding.model, dict[str, object]()
    if model.correlate != "all" and suspect.coefficients:
        changes["correlate"], variant = "all", variant.with_more_effects()
    has_covariates = any(each.covariates for each in suspect.model.outcomes.values())
    if has_covariates and variant.own("marker", suspect.place, "effect_covariates") == "0":
        changes["effect_covariates"] = None
    return variant.with_own("marker", suspect.place, **changes) if changes else variant


def dropout(variant: Variant, suspect: Suspect) -> Variant:
    """Leaving early becomes an outcome of its own, which shares the subject's effects."""
    if (left := _left_early(suspect)) is None:
        return variant
    latents = [suspect.prefix + name for name in (*suspect.coefficients, "log_variance")]
    if not isinstance(variant.arguments["outcome"], dict):
        variant = variant.changed(outcome={"outcome": variant.arguments["outcome"]})
    outcomes = variant.arguments["outcome"]
    if "left_early" in outcomes:
        return variant.with_terms("outcome", len(outcomes) - 1, "outcome", latents)
    parts = dict(zip(outcomes, suspect.model.outcomes.values(), strict=True))
    own = {name: {key: getattr(part, name) for key, part in parts.items()} for name in ("family", "levels", "baseline")}
    column = np.append(left, np.nan)[suspect.cohort.tables.row_owner]
    variant = variant._replace(visits=variant.visits.assign(**{LEFT_EARLY: column}))
    return variant.changed(outcome=outcomes | {"left_early": f"`{LEFT_EARLY}` ~ {' + '.join(latents)}"}, **own)


def _left_early(suspect: Suspect) -> np.ndarray | None:
    """1 for a subject whose visits stop before its follow-up does, or before the others' do. None if few do."""
    occasions = Occasions.of(suspect.cohort.tables, suspect.encoding.time)
    if len(occasions.later) == 0 or suspect.model.until_column:  # there the outcome is what stops them
        return None
    gaps, size = np.diff(occasions.time)[occasions.later - 1], len(suspect.cohort.ids)
    first, last = (
        pd.Series(occasions.time).groupby(occasions.owner).agg(each).reindex(range(size)).to_numpy()
        for each in ("min", "max")
    )
    closing, slack = first + np.nanquantile(last - first, 0.9), 0.75 * np.median(gaps)
    for group in competing_places(suspect.result.blueprint.encoding) if suspect.model.time else ():
        end = suspect.everyone.outcomes[group[0]].observations.time.numpy()
        closing, slack = np.fmin(closing, end), 1.5 * np.quantile(gaps, 0.9)
    left = (closing - last > slack) + 0 * last
    return left if min(np.nansum(left), np.nansum(1 - left)) >= max(LEAST_LEFT, LEAST_LEAVING * size) else None


def wider_priors(variant: Variant, suspect: Suspect) -> Variant:
    """The prior may be what decides."""
    return variant if suspect.result.maximum else variant._replace(prior_width=PRIOR_WIDTH)


RIVALS = {  # roughly the slowest first, so that the cores finish together
    "dropout that depends on the effects": dropout,
    "the current value in the hazard": current_value,
    "a learned transform": learned_transform,
    "heavy tails": heavy_tails,
    "a floor or ceiling": floor_or_ceiling,
    "a more flexible trend": flexible_trend,
    "a curve in the level": level_curve,
    "serial correlation": serial_correlation,
    "every coefficient in the outcome": every_coefficient,
    "a variance tied to level and covariates": related_effects,
    "the last visit left out": without_last(1),
    "the last two visits left out": without_last(2),
    "wider priors": wider_priors,
}


def rival_variants(result: Result, cohort: AnyCohort, original: Variant) -> dict[str, Variant]:
    """Those that apply."""
    markers, found = {term.marker for _, term in variability_terms(result.blueprint.encoding.model)}, {}
    for name, rival in RIVALS.items():
        variant = original
        for place in sorted(markers):
            variant = rival(variant, Suspect(result, cohort, place))
        if variant is not original:
            found[name] = variant
    return found
