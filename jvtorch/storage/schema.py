"""The format: each record's stored name and fields, and the class that it is read into. `docs/format.md` describes it.

The stored names are fixed. Where an attribute is renamed, write `stored_name=attribute` here, and files do not change.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from jvtorch.data.average_visit import AverageVisit
from jvtorch.data.cohort import Centred, Encoding
from jvtorch.data.composite import CompositeEncoding
from jvtorch.data.effect_covariates import EffectCovariates
from jvtorch.data.responses import OutcomeCoding
from jvtorch.density.renewed import PointsState
from jvtorch.effects.covariance import EffectCovariance
from jvtorch.effects.joined import JoinedLayout
from jvtorch.effects.layout import EffectLayout
from jvtorch.effects.traits import AverageDesigns, Shifts
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.fitting.composite import CompositeBlueprint
from jvtorch.fitting.keeper import Checkpoint
from jvtorch.fitting.result import DataUsed, Result, RunRecord
from jvtorch.fitting.wald import Maximum
from jvtorch.formulas.composite import Composite
from jvtorch.formulas.design import Design
from jvtorch.formulas.parts import MarkerPart, OutcomePart
from jvtorch.formulas.specification import Specification
from jvtorch.inference.hmc import Point
from jvtorch.inference.maximum import MaximumState
from jvtorch.inference.sampler import SamplerState
from jvtorch.inference.svi import VariationalState
from jvtorch.inference.target import Gaussian
from jvtorch.inference.transport import Bend, Transport
from jvtorch.integrals.base import Quadrature
from jvtorch.joint.composite import CompositeParameters
from jvtorch.joint.parameters import JointParameters
from jvtorch.joint.spread import Spread
from jvtorch.markers.between import BetweenVariance
from jvtorch.markers.coefficients import MarkerCoefficients
from jvtorch.markers.ordinal import RatingScale
from jvtorch.markers.reduction import Floor
from jvtorch.markers.residuals import Residuals
from jvtorch.markers.table import DISTRIBUTIONS
from jvtorch.markers.transform import SplineTransform
from jvtorch.outcomes.base import Family
from jvtorch.outcomes.parameters import OutcomeParameters, Recentring
from jvtorch.outcomes.survival.moving import MovingHazard
from jvtorch.outcomes.table import FAMILIES
from jvtorch.parameters.blocks import Affine

FORMAT_VERSION = 2


class Stored(NamedTuple):
    """A record as a file has it, which is what migrations work on."""

    name: str
    fields: dict[str, Any]


class Record(NamedTuple):
    """How one class is stored."""

    kind: type
    fields: str  # `stored_name` or `stored_name=attribute`, between spaces
    build: Callable[..., Any] | None = None  # from the attributes, where the class alone will not do

    @property
    def attributes(self) -> dict[str, str]:
        """By stored name."""
        return {each.partition("=")[0]: each.rpartition("=")[2] for each in self.fields.split()}


def _blueprint(**attributes: Any) -> Blueprint:
    """Terms and the predictor are not stored. They come from the formulas, which are checked anew."""
    blueprint = Blueprint(**attributes | {"encoding": attributes["encoding"].with_terms()})
    encoding, outcome = blueprint.encoding, blueprint.joint.outcome
    if encoding.covariates is None:
        return blueprint
    predictor = encoding.predictor(blueprint.joint.layout, outcome.covariate_scaling, outcome.knots)
    return blueprint.with_outcome(replace(outcome, predictor=predictor))


def _composite_blueprint(**attributes: Any) -> CompositeBlueprint:
    """See `_blueprint`."""
    blueprint = CompositeBlueprint(**attributes | {"encoding": attributes["encoding"].with_terms()})
    layout, parts = blueprint.joint.layout, zip(blueprint.joint.outcomes, blueprint.encoding.outcomes, strict=True)
    return blueprint.with_outcomes(
        [replace(own, predictor=part.predictor(layout, own.covariate_scaling, own.knots)) for own, part in parts]
    )


MODEL_FIELDS = (
    "subject marker random outcome family variance random_variance correlate time residual until reference priors "
    "rounding levels baseline effect_covariates distribution limits transform between_variance random_inertia"
)
SCHEMA = {
    "fit": Record(Result, "blueprint draws statistics data run cohort_spread maximum failed_checks"),
    "checkpoint": Record(
        Checkpoint,
        "blueprint fingerprint method seed device generator compile_from rule quadrature_error modes state points",
    ),
    "data": Record(
        DataUsed,
        "subjects visits without_visits with_outcome classes floored visits_left_out outcomes_left_out date_columns "
        "fingerprint subjects_left_out censored parts",
    ),
    "run": Record(RunRecord, "method seed device compiled rule quadrature_error warmup settled modes pareto_k options"),
    "spread": Record(Spread, "centre covariance shares means variances"),
    "maximum": Record(Maximum, "table inside log_likelihood boundary undetermined"),
    "quadrature": Record(Quadrature, "double nodes fineness by_points"),
    "points": Record(PointsState, "seed is_pinned anchors tilt reference slope_error renewals counters"),
    "blueprint": Record(Blueprint, "encoding parameters=joint floor weakly_identified", _blueprint),
    "encoding": Record(
        Encoding,
        "model marker fixed random variance varying typical_visit time typical_times covariates outcome typical "
        "effect_covariates average_visit own_variance between needed_traits",
    ),
    "model": Record(Specification, MODEL_FIELDS),
    "composite model": Record(Composite, "arguments=given"),
    "marker model": Record(MarkerPart, f"{MODEL_FIELDS} shared_covariates own_covariates"),
    "outcome model": Record(OutcomePart, f"{MODEL_FIELDS} marker_names ends"),
    "composite blueprint": Record(
        CompositeBlueprint,
        "encoding parameters=joint floors weakly_identified hazard_nodes hazard_shape hazard_error",
        _composite_blueprint,
    ),
    "composite encoding": Record(CompositeEncoding, "model markers outcomes changing rates"),
    "composite parameters": Record(CompositeParameters, "layout markers outcome_prefixes outcomes=outcome_blocks"),
    "joined layout": Record(JoinedLayout, "prefixes markers read"),
    "design": Record(Design, "levels transform_state names owners", lambda **rest: Design([], **rest)),
    "centred": Record(Centred, "design centre"),
    "coding": Record(OutcomeCoding, "levels response offset entry duration strata unseen censored_codes"),
    "effect_covariates": Record(EffectCovariates, "design stand_ins centre root"),
    "average_visit": Record(AverageVisit, "steady visits weights"),
    "floor": Record(Floor, "rounding heavily_tied exact"),
    "parameters": Record(
        JointParameters, "marker effects residuals twins average outcome distribution curve between variance_twins"
    ),
    "transform": Record(SplineTransform, "knots anchors"),
    "ratings": Record(RatingScale, "knots anchors ratings"),
    "between": Record(BetweenVariance, "basis"),
    "marker": Record(MarkerCoefficients, "mean log_variance shifts flat_mean"),
    "affine": Record(Affine, "basis origin"),
    "shifts": Record(Shifts, "pairs basis loadings carry"),
    "effects": Record(EffectCovariance, "layout basis"),
    "layout": Record(EffectLayout, "terms random_variance correlate has_intercept slopes inertia"),
    "residuals": Record(Residuals, "kind gap grid inertia"),
    "average_designs": Record(AverageDesigns, "fixed random own_random"),
    "outcome": Record(OutcomeParameters, "family basis blur is_latent recentring covariate_scaling knots"),
    "recentring": Record(Recentring, "weights offset shear changed"),
    "hmc": Record(
        SamplerState,
        "transport point step_size suspect_step length phase nearly_normal window warmup_iterations gradients goal "
        "records noise",
        lambda records, **rest: SamplerState(records=list(records), **rest),
    ),
    "svi": Record(VariationalState, "start weights rate stages settled"),
    "ml": Record(MaximumState, "approximation rounds settled"),
    "point": Record(Point, "standard log_density gradient position target_log_density target_gradient"),
    "transport": Record(Transport, "base bends"),
    "gaussian": Record(Gaussian, "centre scale"),
    "bend": Record(Bend, "normal offset push skew"),
} | {
    f"family {name}": Record(kind, kind.stored)
    for name, kind in (FAMILIES | {"none": Family, "moving": MovingHazard}).items()
}
SCHEMA |= {f"marker {name}": Record(kind, "") for name, kind in DISTRIBUTIONS.items() if name != "ordinal"}
_NAMES = {record.kind: name for name, record in SCHEMA.items()}


def to_stored(value: Any) -> Any:
    """A record as it is stored; anything else as it is."""
    if (name := _NAMES.get(type(value))) is None:
        return value
    stored = {key: getattr(value, attribute) for key, attribute in SCHEMA[name].attributes.items()}
    if name == "hmc" and stored["records"]:
        stored["records"] = torch.stack(stored["records"])
    return Stored(name, stored)


def from_stored(value: Any) -> Any:
    """Build the records in a value. They are of the schema's classes and no others."""
    if isinstance(value, Stored):
        record = SCHEMA[value.name]
        fields = record.attributes.items()  # one that an older file lacks takes its class's default
        found = {attribute: from_stored(value.fields[key]) for key, attribute in fields if key in value.fields}
        return (record.build or record.kind)(**found)
    return type(value)(map(from_stored, value)) if isinstance(value, list | tuple) else value
