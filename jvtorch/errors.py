"""The errors and warnings that jvtorch raises."""

import difflib
import re
from collections.abc import Iterable

from jvtorch.habits import ADVICE

MOST_LISTED = 30


class InputError(ValueError):
    """The data, a formula, a prior or an option cannot be used. The message names the cause."""


class ConvergenceWarning(UserWarning):
    """A fit's estimates should not be relied on."""


class DataWarning(UserWarning):
    """The data can be fitted, but some of them look like a mistake. The message names the values and the cure."""


class PriorWarning(UserWarning):
    """The data say too little of some parameters: the prior decides them, or their estimates lie on a boundary."""


class Stopped(Exception):  # noqa: N818
    """A run was saved and stopped before its end. The same call resumes it."""


def unknown(kind: str, name: object, known: Iterable[object]) -> InputError:
    """An error for a name that is not one of `known`, with what to write instead."""
    names, opening = list(dict.fromkeys(map(str, known))), f"Unknown {kind} {name!r}."
    alike = {each.lower(): each for each in names if _could_mean(str(name), each)}
    if str(name).lower() not in alike and (advice := ADVICE.get(kind, {}).get(str(name).lower())):
        return InputError(f"{opening} {advice}")
    if nearest := difflib.get_close_matches(str(name).lower(), alike, n=1, cutoff=0):
        return InputError(f"{opening} Did you mean {alike[nearest[0]]!r}?")
    listed = ", ".join(map(repr, names[:MOST_LISTED])) + ", ..." * (len(names) > MOST_LISTED)
    return InputError(f"{opening} Choose from {listed}." if names else f"{opening} There is none to choose from.")


def _could_mean(written: str, name: str) -> bool:
    """Whether `written` is `name` but for case, punctuation, slips of typing, or its last words left off."""
    given, words = (re.findall(r"[^\W_]+", each.lower()) for each in (written, name))
    if not given or "".join(given) == "".join(words):
        return bool(given)
    if len(given) < len(words):
        return given == words[: len(given)] and len(written) > 2
    return len(given) == len(words) and all(map(_is_slip, given, words, strict=True))


def _is_slip(written: str, word: str) -> bool:
    """Slips seldom touch the first letter or a number: weight is not height, nor sbp2 sbp1."""
    if written[0] != word[0] or re.findall(r"\d+", written) != re.findall(r"\d+", word):
        return False
    return sorted(written) == sorted(word) or difflib.SequenceMatcher(None, written, word).ratio() >= 0.8


def require_known(kind: str, names: Iterable[object], known: Iterable[object]) -> None:
    """Raise `unknown` for the first of `names` that is not known."""
    choices = list(known)
    for name in names:
        if name not in choices:
            raise unknown(kind, name, choices)


def first_line(error: BaseException) -> str:
    """Of a library's message, which can run to pages."""
    return str(error).strip().split("\n")[0] or type(error).__name__
