"""Turn a column, however it is stored, into floats or into a categorical of text."""

import re
import warnings
from collections.abc import Iterable

import numpy as np
import pandas as pd
from pandas.api import types

from jvtorch.errors import DataWarning, InputError
from jvtorch.values import dates

MISSING_TEXT = ("", ".", "NA", "na", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "<NA>")
TRUTH = {"true": 1.0, "false": 0.0}
YES_NO = {**TRUTH, "yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0, "t": 1.0, "f": 0.0, "1": 1.0, "0": 0.0}
ISO_DATE = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d.*)?"
NUMBER_LIKE = r"[-+−$€£]?\s*[\d.,'’\s]*\d[\d.,]*(?:[eE][-+]?\d+)?\s*%?"
DECIMAL_COMMA = r"[-+]?[\d.]*\d,\d+(?:[eE][-+]?\d+)?"
DATE_LIKE = (
    r"(?:\d{1,4}[-/.](?:\d{1,2}|[A-Za-z]{3})[-/.]\d{1,4}|\d\d[A-Za-z]{3}\d{2,4}|\d\d?\.? [^\d ]{3,10} \d{4}|"
    rf"(?i:\d\d? (?:{dates.MONTH_NAMES}) \d\d|(?:{dates.MONTH_NAMES}) \d\d?, \d\d))(?:[T :].*)?"
)
# These never choose the event. They only show that an order, which Stata gives to any labels, cannot be trusted to.
NON_EVENT_WORDS = (
    r"\b(no|non\w*|not|none|never|without|free|absent|negative|alive|living|surviv\w*|censor\w*|controls?|healthy|"
    r"well|normal|unaffected|nein|kein\w*|nee|geen|pas|sans|sin)\b"
)
EVENT_WORDS = r"\b(yes|dead|death|died|deceased|cases?|event|ill|present|positive)\b"


def label(value: object) -> str:
    """A value as the text of a level: 2 and 2.0 are both '2'."""
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    if isinstance(value, float | np.floating):
        return str(int(value)) if float(value).is_integer() else str(value)
    return value.decode().strip() if isinstance(value, bytes) else str(value).strip()


def is_text(column: pd.Series) -> bool:
    """Whether a tidy column holds levels, not numbers."""
    return isinstance(column.dtype, pd.CategoricalDtype)


def as_labels(column: pd.Series) -> pd.Series:
    """A categorical of labels. Levels keep an order that was chosen for them, and are otherwise sorted."""
    codes, values = pd.factorize(column, sort=not types.is_object_dtype(column))
    labels = pd.Index([label(value) for value in values], dtype=object)
    levels = labels[~labels.isin(MISSING_TEXT)].unique()
    ordered = is_text(column) and column.cat.ordered
    # pandas and R sort categories as text unless told otherwise, which puts 10 before 2.
    if not is_text(column) or (not ordered and levels.is_monotonic_increasing):
        levels = _sorted(levels)
    recoded = np.append(levels.get_indexer(labels), -1)[codes]
    return pd.Series(pd.Categorical.from_codes(recoded, levels, ordered), column.index, name=column.name)


def _sorted(levels: pd.Index) -> pd.Index:
    numbers = pd.to_numeric(levels, errors="coerce")
    return levels.sort_values() if numbers.isna().any() else levels[np.lexsort((levels, numbers))]


def are_numbers(levels: Iterable[str]) -> bool:
    """Whether every label is a number."""
    return bool(pd.to_numeric(pd.Series(list(levels), dtype=object), errors="coerce").notna().all())


def ranked_levels(column: pd.Series) -> list[str]:
    """The levels from the lowest: numbers go by their size, unless the column is an ordered categorical."""
    labels = as_labels(column).cat
    return list(
        _sorted(labels.categories) if are_numbers(labels.categories) and not labels.ordered else labels.categories
    )


def tidy(column: pd.Series, keep_text: bool = False) -> pd.Series:
    """Floats for numbers, booleans and dates (as days since 1970); a categorical of labels for the rest.

    Text that is wholly numbers, true and false, or unambiguous dates counts as those, unless `keep_text`.
    """
    if types.is_timedelta64_dtype(column) or column.dtype.kind == "m":
        return (column / pd.Timedelta(days=1)).astype(float)
    if column.dtype.kind == "M":
        return dates.days(column)
    if (types.is_numeric_dtype(column) or types.is_bool_dtype(column)) and not is_text(column):
        if column.dtype.kind == "c":
            raise InputError(f"Column {column.name!r} holds complex numbers.")
        return pd.Series(column.to_numpy(float, na_value=np.nan), column.index, name=column.name)
    labels = as_labels(column)
    if keep_text or is_text(column):
        return labels
    levels = labels.cat.categories.to_series()
    numbers = pd.to_numeric(levels, errors="coerce")
    if numbers.notna().all():
        numbers = levels.astype(float)  # exact, where pandas' fast parser can be off in the last digit
    elif levels.str.lower().isin(TRUTH).all():
        numbers = levels.str.lower().map(TRUTH)
    elif dates.is_date(levels.iloc[0]):
        numbers = dates.days_from_text(levels)
    if numbers.isna().any():
        return labels
    return pd.Series(np.append(numbers.to_numpy(float), np.nan)[labels.cat.codes], column.index, name=column.name)


def is_iso_date(text: str) -> bool:
    """Whether text is a date written as 2024-12-31, with or without a time."""
    return re.fullmatch(ISO_DATE, text) is not None


def holds_dates(column: pd.Series) -> bool:
    """Whether `tidy` reads a column as dates."""
    return any(dates.is_date(label(value)) for value in column.dropna().iloc[:20])


def example(column: pd.Series, where: pd.Series | np.ndarray) -> str:
    """The first value at which `where` holds, and whose it is. Columns here are indexed by subject."""
    found = column[np.asarray(where, dtype=bool)]
    value = found.iloc[0]
    return f"{value if isinstance(value, str) else label(value)!r} (subject {label(found.index[0])})"


def require_numbers(column: pd.Series) -> pd.Series:
    """A tidy column as floats, or an error that shows the text in the way."""
    if not is_text(column):
        return column
    converted = tidy(column.astype(object))
    if is_text(converted):
        raise _not_numbers(converted, "")
    return converted


def refuse_disguised_numbers(column: pd.Series) -> None:
    """Stop a numeric or date column that holds stray text from turning into a factor."""
    counts = column.value_counts()
    counts = counts[counts > 0]
    levels = counts.index.astype(object).to_series()
    if are_numbers(levels):
        return  # the user's own categorical
    numeric = (levels.str.fullmatch(f"{NUMBER_LIKE}|{DATE_LIKE}") | levels.map(dates.is_date)).to_numpy(bool)
    if 2 * numeric.sum() >= len(counts) or 2 * counts[numeric].sum() >= counts.sum():
        raise _not_numbers(column, f" If these are categories, write C({column.name}).")


def warn_of_spellings(column: pd.Series) -> None:
    """Warn where two levels of a tidy column are one word typed in two ways, as Male and male."""
    levels = column.cat.remove_unused_categories().cat.categories.to_series().astype(object)
    words = levels.str.normalize("NFKC").str.casefold().str.rstrip(".")
    words = words[words.duplicated(keep=False) & (words.str.len() != 2)]  # Aa and AA are genotypes
    if len(words):
        first, second = words.index[words == words.iloc[0]][:2]
        warnings.warn(
            f"Column {column.name!r} has both {first!r} and {second!r}, which count as two levels. Spell them alike, "
            f"or write C({column.name}) if they do differ.",
            DataWarning,
            stacklevel=2,
        )


def _not_numbers(column: pd.Series, advice: str) -> InputError:
    levels = column.cat.remove_unused_categories().cat.categories.to_series()
    text = levels[pd.to_numeric(levels, errors="coerce").isna()]
    if len(unread := text[dates.days_from_text(text).isna()]):
        text = unread
    if len(odd := text[~(text.str.fullmatch(f"{DECIMAL_COMMA}|{DATE_LIKE}") | text.map(dates.is_date))]):
        text, cure = odd, "Correct it, or name it under the reader's `missing` if it means missing."
        if len(odd) == len(levels):
            cure += " For the codes behind Stata's or SPSS's labels, read the file with labels=False."
    elif text.str.fullmatch(DECIMAL_COMMA).any():
        cure = "If the comma is a decimal mark, read the file with decimal=','; if not, with decimal='.'."
    elif text.map(dates.is_date).all():
        cure = "There is no such date." if len(unread) else "Convert the column with pd.to_datetime."
    else:
        cure = "Write dates as 2024-12-31, since the order of day and month, or the century, could be mistaken."
    shown = example(column, column.isin(text))
    return InputError(f"Column {column.name!r} should hold numbers, but has {shown}. {cure}{advice}")


def event_level(outcome: pd.Series, reference: object | None) -> tuple[str, str]:
    """The labels of a binary outcome's non-event and event."""
    levels = ranked_levels(outcome)
    name = outcome.name
    if is_text(outcome) and reference is None and all(level.lower() in YES_NO for level in levels):
        levels = sorted({YES_NO[level.lower()]: level for level in levels}.values(), key=lambda x: YES_NO[x.lower()])
        outcome = pd.Series()
    if len(levels) < 2:
        held = f"is {levels[0]!r} for every subject" if levels else "is missing for every subject"
        raise InputError(f"The outcome {name!r} {held} that can be used; it needs two classes.")
    if len(levels) > 2:
        shown = ", ".join(map(repr, levels[:6])) + ", ..." * (len(levels) > 6)
        labels = as_labels(outcome)
        rarest = example(labels, labels == labels.value_counts().index[-1])
        raise InputError(
            f"The outcome {name!r} has {len(levels)} values ({shown}), the rarest {rarest}, but a binary outcome has "
            f"two. Recode it, or write a condition such as I({name} == ...)."
        )
    if reference is not None:
        if label(reference) not in levels:
            raise InputError(f"The reference level {reference!r} is not a value of {name!r}: {levels}.")
        levels.sort(key=lambda level: level != label(reference))
    elif is_text(outcome) and not are_numbers(levels) and (not outcome.cat.ordered or _reads_backwards(*levels)):
        raise InputError(
            f"The outcome {name!r} is {levels[0]!r} or {levels[1]!r}. Say which is not the event, "
            f"with reference={{{name!r}: ...}}."
        )
    return levels[0], levels[1]


def _reads_backwards(earlier: str, later: str) -> bool:
    """Whether the words of two ordered levels suggest that the earlier is the event."""
    earlier, later = (level.lower().replace("_", " ") for level in (earlier, later))
    is_event = re.search(EVENT_WORDS, earlier) and not re.search(NON_EVENT_WORDS, earlier)
    return bool(is_event or re.search(NON_EVENT_WORDS, later) or later.endswith(f" {earlier}"))


def event_indicator(outcome: pd.Series, levels: tuple[str, str]) -> np.ndarray:
    """1 for the event, 0 for the non-event and NaN where the outcome is missing."""
    labels = as_labels(outcome)
    meaning = {YES_NO.get(level.lower(), level): float(index) for index, level in enumerate(levels)}
    if len(meaning) < 2:
        meaning = {level: float(index) for index, level in enumerate(levels)}
    codes = [meaning.get(level, meaning.get(YES_NO.get(level.lower(), level), -1)) for level in labels.cat.categories]
    indicator = np.array([*codes, np.nan])[labels.cat.codes]
    if (indicator < 0).any():
        raise InputError(f"The outcome {outcome.name!r} has {example(labels, indicator < 0)}, not one of {levels}.")
    return indicator


def require_among(labels: pd.Series, levels: tuple[str, ...]) -> None:
    """Refuse an outcome that is not one of its classes."""
    if (stray := ~labels.isin(levels)).any():
        raise InputError(f"The outcome {labels.name!r} has {example(labels, stray)}, not one of {list(levels)}.")
