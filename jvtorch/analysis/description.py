"""The cohort table."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from jvtorch.analysis.occasions import NO_ORDER, Occasions, stand_in
from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.data.composite import AnyCohort, AnyEncoding, competing_places
from jvtorch.data.tables import Tables, visit_columns
from jvtorch.errors import DataWarning, InputError
from jvtorch.fitting.options import require_count
from jvtorch.outcomes.survival.causes import first_events
from jvtorch.values import columns
from jvtorch.values.disclosure import LEAST_CELL, count_subjects, holders, rests_on_few, round_quantiles

MOST_WAVES, MOST_GIVEN_WAVES = 12, 100


def waves(tables: Tables, encoding: Encoding) -> pd.Series:
    """Each visit's wave, a categorical: its time where times are few, or else that time's number within the subject.

    A visit without a time has none. The series is named for any column that stands in for `time`.
    """
    time, name = encoding.time, stand_in(encoding) or None
    if time is None:
        return pd.Series(pd.Categorical.from_codes(np.full(len(tables.owner), -1), pd.Index([])))
    if (values := tables.visits[time]).nunique() <= MOST_WAVES:
        shown = (
            pd.to_datetime(values, unit="D").dt.strftime("%Y-%m-%d") if time in tables.date_columns else values.round(6)
        )
        labels = columns.as_labels(shown).cat
        return pd.Series(labels.rename_categories([f"{time} {level}" for level in labels.categories]).array, name=name)
    occasions, codes = Occasions.of(tables, time), np.full(len(tables.owner), -1)
    number = occasions.number
    longest = int(np.quantile(number, 0.99)) + 1
    width = -(-longest // MOST_WAVES)
    count = -(-longest // width)
    names = [f"visit {wave * width + 1}" + f"-{(wave + 1) * width}" * (width > 1) for wave in range(count)]
    if number.max() >= count * width:
        names[-1] = f"visit {(count - 1) * width + 1}+"
    codes[occasions.visits] = np.minimum(number // width, count - 1)[occasions.place]
    return pd.Series(pd.Categorical.from_codes(codes, pd.Index(names)), name=name)


def without_wave(encoding: Encoding, wave: pd.Series) -> str:
    """Says which visits `waves` leaves out, and why; or else is empty."""
    if encoding.time is None:
        return f"Nothing is shown by wave, as {NO_ORDER}."
    return f"Visits with no {encoding.time} ({wave.isna().sum():,}) are in no wave." * bool(wave.isna().any())


def read_columns(
    encoding: Encoding, cohort: Cohort, visits: pd.DataFrame, subjects: pd.DataFrame | None, names: Sequence[str]
) -> pd.DataFrame:
    """Tidy columns for each of the cohort's visits."""
    names = [names] if isinstance(names, str) else list(names)
    extra = visit_columns(encoding.model, visits, None if set(names) <= set(visits) else subjects, names)
    return extra.loc[cohort.tables.rows].reset_index(drop=True)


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
    extra = read_columns(encoding, cohort, visits, subjects, [*names, *filter(None, [wave])])
    if wave is None:
        by_time = waves(cohort.tables, encoding)
        if note := without_wave(encoding, by_time):
            warnings.warn(f"{note} `wave` can name a column of waves.", DataWarning, stacklevel=2)
        return by_time, extra
    labels = columns.as_labels(extra[wave]).rename(None)
    if len(labels.cat.categories) > MOST_GIVEN_WAVES:
        raise InputError(f"{wave!r} has {len(labels.cat.categories):,} values, too many for waves. Round or group it.")
    return labels.cat.rename_categories([f"{wave} {level}" for level in labels.cat.categories]), extra[names]


def describe(
    encoding: Encoding,
    cohort: Cohort,
    wave: pd.Series,
    extra: pd.DataFrame,
    min_visits: int | None,
    shared: bool = False,
    outcomes: Sequence[Encoding] = (),
) -> pd.DataFrame:
    """See `JointModel.describe`. `wave` and the tidy columns of `extra` have a row for each of the cohort's visits.

    A `shared` table lacks each wave, cell and level that rests on fewer than `LEAST_CELL` subjects.
    """
    tables, counts = cohort.tables, cohort.counts.numpy()
    if min_visits is not None:
        require_count("min_visits", min_visits, 0)
    included = counts >= (min_visits or 0)
    by_visit, by_subject = _variables(encoding, tables, extra, outcomes)

    def column(visits: np.ndarray, subjects: np.ndarray) -> dict[tuple[str, str], float]:
        sizes = {("subjects", "n"): float(len(subjects)), ("visits", "n"): float(visits.sum())}
        own = _summaries(by_visit[visits], tables.owner[visits] if shared else None)
        return sizes | own | _summaries(by_subject.iloc[subjects], subjects if shared else None)

    table = {}
    for level in wave.cat.categories:
        visits = (wave == level).to_numpy() & included[tables.owner]
        table[level] = column(visits, np.unique(tables.owner[visits]))
    for name, members in (
        {"all": included} if min_visits is None else {"included": included, "excluded": ~included}
    ).items():
        table[name] = column(members[tables.owner], np.flatnonzero(members))
    frame = pd.DataFrame(table).rename_axis(index=["variable", "statistic"], columns=wave.name)
    if not shared:
        return frame
    frame = frame.loc[:, frame.loc[("subjects", "n")] >= LEAST_CELL]
    if 0 < count_subjects(tables.owner[~wave.isin(frame.columns).to_numpy()]) < LEAST_CELL:
        # The total less the waves shown would give back the visits that they lack.
        frame.loc[frame.index.isin(by_visit.columns, level=0), ~frame.columns.isin(wave.cat.categories)] = np.nan
    return frame.dropna(how="all")


def _variables(
    encoding: Encoding, tables: Tables, extra: pd.DataFrame, outcomes: Sequence[Encoding]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Those by visit and those by subject, with factors and codes as labels."""
    factors = {name for part in (encoding, *outcomes) for design in part.designs for name in design.levels}
    for part in outcomes:
        if len(part.outcome_levels) > 2 or (part.outcome and part.outcome.censored_codes):
            factors.add(part.model.response_variables[-1])
    further = extra.drop(columns=tables.visits.columns, errors="ignore")
    by_visit = pd.concat([tables.visits.reset_index(drop=True), further], axis=1)
    frames = by_visit.drop(columns=tables.subjects.columns, errors="ignore"), tables.subjects.reset_index(drop=True)
    for frame in frames:
        for name in frame.columns:
            if name in factors or (frame[name].nunique() == 2 and name != encoding.time):
                frame[name] = columns.as_labels(frame[name])
    return frames


def outcome_groups(encoding: AnyEncoding, cohort: AnyCohort, label: Callable[[str], str] = str) -> pd.Series:
    """Each subject's group, a categorical: its class of the first outcome, its cause, or its side of the median."""
    if not encoding.outcomes:
        raise InputError("This model has no outcome to describe the cohort by.")
    part, values, names = encoding.outcomes[0], cohort.outcomes[0].outcome.numpy(), list(encoding.model.outcomes)
    name = label(names[0][:-1] or part.model.outcome_text)
    if part.model.has_follow_up:
        group = competing_places(encoding)[0]
        values = first_events([cohort.outcomes[place].observations for place in group]).value.numpy()
        event = part.model.outcome_response.text  # type: ignore[union-attr]
        levels = ["censored", *(label(names[place][:-1] or event) for place in group)]
    elif not (levels := [f"{name} = {level}" for level in part.outcome_levels]):
        (middle,) = round_quantiles(values[~np.isnan(values)], [0.5])
        values, levels = (values > middle) + 0 * values, [f"{name} {side} {middle:.4g}" for side in ("up to", "above")]
    codes = np.nan_to_num(values, nan=len(levels)).astype(int)
    return pd.Series(pd.Categorical.from_codes(codes, pd.Index([*levels, "unknown"]))).cat.remove_unused_categories()


def table_one(
    encoding: AnyEncoding, cohort: AnyCohort, groups: pd.Series, extra: pd.DataFrame, shared: bool = False
) -> pd.DataFrame:
    """A column for each of the subjects' `groups`, and one for all. See `describe` for `extra` and `shared`.

    What changes between visits is averaged within each subject first, so that all count alike.
    """
    size, frames = len(cohort.ids), list[pd.DataFrame]()
    for prefix, part, own in zip(encoding.model.markers, encoding.markers, cohort.markers, strict=True):
        by_visit, by_subject = _variables(part, own.tables, pd.DataFrame() if frames else extra, encoding.outcomes)
        name = part.model.marker_response.variables[0]
        grouped = by_visit.drop(columns=[part.time], errors="ignore").groupby(own.tables.owner)
        numbers = [each for each in grouped.obj if not columns.is_text(by_visit[each])]
        summaries = grouped.first().assign(**grouped[numbers].mean())
        if name in numbers:
            summaries.insert(1, f"SD of {name} within a subject", grouped[name].std())
        frames += [pd.DataFrame({f"{prefix}visits": own.counts.numpy()}, dtype=float), summaries.reindex(range(size))]
    people = pd.concat([*frames, by_subject.drop(columns=_codes(encoding), errors="ignore")], axis=1)
    people = people.loc[:, ~people.columns.duplicated()]
    members = {str(level): np.flatnonzero(groups == level) for level in groups.cat.categories} | {
        "all": np.arange(size)
    }
    table = {
        name: {("subjects", "n"): float(len(rows))} | _summaries(people.iloc[rows], rows if shared else None)
        for name, rows in members.items()
    }
    frame = pd.DataFrame(table).rename_axis(index=["variable", "statistic"])
    if not shared:
        return frame
    # The total less the other groups would give back a cell that is left out.
    frame["all"] = frame["all"].mask(frame.drop(columns="all").isna().sum(axis=1) == 1)
    return frame.loc[:, frame.loc[("subjects", "n")] >= LEAST_CELL].dropna(how="all")


def _codes(encoding: AnyEncoding) -> list[str]:
    """The columns that `outcome_groups` shows already, and those that stand for an interval."""
    derived = [name for each in encoding.outcomes if each.model.interval for name in each.model.response_variables[-3:]]
    return derived + [each.model.response_variables[-1] for each in encoding.outcomes[:1] if each.outcome_levels]


def _summaries(frame: pd.DataFrame, owner: np.ndarray | None) -> dict[tuple[str, str], float]:
    """Given each row's `owner`, a summary that rests on a few subjects is NaN."""
    rows: dict[tuple[str, str], float] = {}
    for name, column in frame.items():
        if columns.is_text(column):
            shares = 100 * column.value_counts(sort=False) / (column.count() or np.nan)
            if owner is not None:
                shares = shares.mask(_rare_levels(holders(column, owner)).to_numpy())
            rows |= {(str(name), f"% {level}"): share for level, share in shares.iloc[int(len(shares) == 2) :].items()}
        else:
            is_shown = owner is None or not rests_on_few(column.to_numpy(), owner)
            mean, sd = (column.mean(), column.std()) if is_shown else (np.nan, np.nan)
            rows |= {(str(name), "mean"): mean, (str(name), "sd"): sd}
    return rows


def _rare_levels(counts: pd.Series) -> pd.Series:
    """From each level's subjects: the rare ones, with the next smallest if 100% less the rest would tell."""
    is_rare = counts < LEAST_CELL
    if 0 < counts[is_rare].sum() < LEAST_CELL and not is_rare.all():
        is_rare[counts[~is_rare].idxmin()] = True
    return is_rare
