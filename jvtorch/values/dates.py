"""Dates in text, where they can be read in one way only."""

import re

import pandas as pd

MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTH_NUMBERS = {name[:size]: str(number) for number, name in enumerate(MONTHS, 1) for size in (3, 4, None)}
MONTH_NAMES = "|".join(_MONTH_NUMBERS)
_WEEKDAY, _DAY, _GAP = r"(?:[a-z]{3,9},? )?", r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"[-/., ]*"
_MONTH, _YEAR = f"(?P<month>{MONTH_NAMES})", r"(?P<year>\d{4})"
_TIME = r"(?:(?:[t:]|,? +)(?P<hour>\d\d?)(?P<rest>:\d\d.*?)(?: ?(?P<half>[ap])m)?)?"
_SPELLINGS = [
    re.compile(f"^{date}{_TIME}$")
    for date in (
        rf"{_YEAR}[-/.](?P<month>\d\d?)[-/.]{_DAY}",
        f"{_WEEKDAY}{_DAY}{_GAP}{_MONTH}{_GAP}{_YEAR}",
        f"{_WEEKDAY}{_MONTH}{_GAP}{_DAY}[-/., ]+{_YEAR}",
        f"{_YEAR}{_GAP}{_MONTH}{_GAP}{_DAY}",
    )
]


def is_date(text: str) -> bool:
    """Whether text has the form of a date with a full year, which comes first unless the month is named."""
    return any(spelling.match(text.lower()) for spelling in _SPELLINGS)


def days(dates: pd.Series) -> pd.Series:
    """Dates, or ISO text, as days since 1970. NaN for anything else."""
    parsed = pd.to_datetime(dates.astype(object), utc=True, format="ISO8601", errors="coerce")
    return ((parsed - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).astype(float)


def days_from_text(text: pd.Series) -> pd.Series:
    """`days` for distinct texts, in any of the forms of `is_date`."""
    text = text.astype(object)
    is_iso = text.str.fullmatch(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d[^mM]*)?").to_numpy(bool)
    return days(text.where(is_iso, text[~is_iso].map(_as_iso)))


def _as_iso(text: str) -> str | None:
    match = next(filter(None, (spelling.match(text.lower()) for spelling in _SPELLINGS)), None)
    if match is None:
        return None
    hour = int(match["hour"] or 0)
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "p")
    month = _MONTH_NUMBERS.get(match["month"], match["month"])
    return f"{match['year']}-{month:0>2}-{match['day']:0>2}T{hour:02}{(match['rest'] or ':00').upper()}"
