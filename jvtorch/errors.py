"""The errors and warnings that jvtorch raises."""

import difflib
from collections.abc import Iterable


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
    """An error for a name that is not one of `known`, with the nearest that is."""
    names = {str(each).lower(): str(each) for each in known}
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.5)
    if nearest:
        return InputError(f"Unknown {kind} {name!r}. Did you mean {names[nearest[0]]!r}?")
    listed = [repr(each) for each in names.values()]
    return InputError(f"Unknown {kind} {name!r}. Choose from {', '.join(listed[:20])}{', ...' * (len(listed) > 20)}.")


def require_known(kind: str, names: Iterable[object], known: Iterable[object]) -> None:
    """Raise `unknown` for the first of `names` that is not known."""
    choices = list(known)
    for name in names:
        if name not in choices:
            raise unknown(kind, name, choices)
