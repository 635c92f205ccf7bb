"""The option that answers each of the marker's checks."""

import pandas as pd

from jvtorch.analysis.checks.table import PILES, TAILS
from jvtorch.formulas.specification import Specification

PILE_FIRST = "the cure for the floor or ceiling first"


def _options(model: Specification, name: str, is_above: bool) -> list[str]:
    """Those that the model lacks, the likeliest first. `is_above` says that the data exceed the replicates."""
    is_ordinal, time = model.distribution == "ordinal", model.time or "time"
    strays = ["distribution='contaminated' for a few stray values"] * (model.distribution in ("normal", "student_t"))
    heavy = ["distribution='student_t'" + " with `limits`" * is_ordinal] * (model.distribution != "student_t") + strays
    spline = ["transform='spline'"] * (not model.transform and not is_ordinal)
    ratings = ["distribution='ordinal' for a short rating scale"] * (not is_ordinal)
    trend = ["a more flexible trend in `marker` and `random`"]
    if name in (*PILES, *TAILS):
        end = int(name.startswith("ceiling"))
        limit = [f"limits={('(low, None)', '(None, high)')[end]}"] * (
            not is_ordinal and (model.limits or [None] * 2)[end] is None
        )
        return limit + ratings if name in PILES else heavy + spline if is_above else limit + spline
    has_ar1 = model.residual == "ar1"
    serial = ["random_inertia=True"] * (not model.random_inertia) if has_ar1 else ["residual='ar1'"]
    correlated = ["random_variance=True"] * (not model.random_variance) + ["correlate='all'"] * (
        model.correlate != "all"
    )
    return {
        "skew overall": spline + heavy,
        "skew within subjects": spline or trend,
        "heavy tails within subjects": heavy
        if is_above
        else strays * (model.distribution != "normal") + spline + ratings,
        "serial correlation": serial * (not is_ordinal and not model.limits and model.residual != "unstructured")
        + trend,
        "variance, last visit less first": [f"variance={time!r}, perhaps with random_variance={time!r}"],
        "correlation of level and variance": correlated + spline,
    }.get(name, [])


def with_advice(table: pd.DataFrame, model: Specification) -> pd.DataFrame:
    """A table of checks, in which the note of each failed one ends with what to try."""
    failed = table[~table["passed"].fillna(True)]
    has_pile = any(name in PILES and _options(model, name, True) for name in failed.index)
    for name, row in failed.iterrows():
        if options := _options(model, str(name), row["observed"] > row["replicated"]):
            options = [PILE_FIRST] * (has_pile and name not in PILES) + options
            table.loc[name, "note"] = "; ".join(filter(None, [row["note"], "try " + " or ".join(options)]))
    return table
