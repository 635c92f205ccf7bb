"""The cohort table."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jvtorch.data import columns
from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.data.tables import Tables, visit_columns
from jvtorch.errors import InputError
from jvtorch.options import require_count

MOST_WAVES, MOST_GIVEN_WAVES = 12, 100


def waves(tables: Tables, time: str | None) -> pd.Series:
    """Each visit's wave, a categorical: its time where times are few, or else its number within the subject."""
    if time is not None and tables.visits[time].nunique() <= MOST_WAVES and tables.visits[time].notna().all():
        values = tables.visits[time]
        shown = (
            pd.to_datetime(values, unit="D").dt.strftime("%Y-%m-%d") if time in tables.date_columns else values.round(6)
        )
        labels = columns.as_labels(shown).cat
        return pd.Series(labels.rename_categories([f"{time} {level}" for level in labels.categories]).array)
    number = np.empty(len(tables.owner), int)
    number[tables.time_order(time)] = np.arange(len(number)) - np.searchsorted(tables.owner, tables.owner)
    longest = int(np.quantile(number, 0.99)) + 1
    width = -(-longest // MOST_WAVES)
    count = -(-longest // width)
    names = [f"visit {wave * width + 1}" + f"-{(wave + 1) * width}" * (width > 1) for wave in range(count)]
    if number.max() >= count * width:
        names[-1] = f"visit {(count - 1) * width + 1}+"
    return pd.Series(pd.Categorical.from_codes(np.minimum(number // width, count - 1), names))


def read_waves(
    encoding: Encoding,
    cohort: Cohort,
    visits: pd.DataFrame,
    subjects: pd.DataFrame | None,
    wave: str | None,
    names: Sequence[str],
) -> tuple[pd.Series, pd.DataFrame]:
    """The wave of each of the cohort's visits, and further tidy columns for them."""
    names = [names] if isinstance(names, str) else list(names)
    extra = visit_columns(encoding.model, visits, subjects, [*names, *filter(None, [wave])])
    extra = extra.loc[cohort.tables.rows].reset_index(drop=True)
    if wave is None:
        return waves(cohort.tables, encoding.time), extra
    labels = columns.as_labels(extra[wave])
    if len(labels.cat.categories) > MOST_GIVEN_WAVES:
        raise InputError(f"{wave!r} has {len(labels.cat.categories):,} values, too many for waves. Round or group it.")
    return labels.cat.rename_categories([f"{wave} {level}" for level in labels.cat.categories]), extra[names]


def describe(
    encoding: Encoding, cohort: Cohort, wave: pd.Series, extra: pd.DataFrame, min_visits: int | None
) -> pd.DataFrame:
    """See `JointModel.describe`. `wave` and the tidy columns of `extra` have a row for each of the cohort's visits."""
    tables, counts = cohort.tables, cohort.counts.numpy()
    if min_visits is not None:
        require_count("min_visits", min_visits, 0)
    included = counts >= (min_visits or 0)
    factors = {
        name
        for design in (encoding.fixed, encoding.random, encoding.variance, encoding.covariates)
        if design
        for name in design.levels
    }
    factors |= set(encoding.model.response_variables[-1:] if len(encoding.outcome_levels) > 2 else ())
    by_visit = pd.concat(
        [tables.visits.reset_index(drop=True), extra.drop(columns=tables.visits.columns, errors="ignore")], axis=1
    )
    by_visit = by_visit.drop(columns=tables.subjects.columns, errors="ignore")
    by_subject = tables.subjects.reset_index(drop=True)
    for frame in (by_visit, by_subject):
        for name in frame.columns:
            if name in factors or (frame[name].nunique() == 2 and name != encoding.time):
                frame[name] = columns.as_labels(frame[name])

    def column(visits: np.ndarray, subjects: np.ndarray) -> dict[tuple[str, str], float]:
        sizes = {("subjects", "n"): float(len(subjects)), ("visits", "n"): float(visits.sum())}
        return sizes | _summaries(by_visit[visits]) | _summaries(by_subject.iloc[subjects])

    table = {}
    for level in wave.cat.categories:
        visits = (wave == level).to_numpy() & included[tables.owner]
        table[level] = column(visits, np.unique(tables.owner[visits]))
    for name, members in (
        {"all": included} if min_visits is None else {"included": included, "excluded": ~included}
    ).items():
        table[name] = column(members[tables.owner], np.flatnonzero(members))
    return pd.DataFrame(table).rename_axis(["variable", "statistic"])


def _summaries(frame: pd.DataFrame) -> dict[tuple[str, str], float]:
    rows: dict[tuple[str, str], float] = {}
    for name, column in frame.items():
        if columns.is_text(column):
            shares = 100 * column.value_counts(sort=False) / (column.count() or np.nan)
            rows |= {(str(name), f"% {level}"): share for level, share in shares.iloc[int(len(shares) == 2) :].items()}
        else:
            rows |= {(str(name), "mean"): column.mean(), (str(name), "sd"): column.std()}
    return rows
