"""Tables of a model with several markers or outcomes."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from jvtorch.errors import require_known


def by_part(tables: Mapping[str, pd.DataFrame], role: str) -> pd.DataFrame:
    """From tables by prefix. A lone part's stays as it is; those of several get an outer index, named `role`."""
    if "" in tables:
        return tables[""]
    levels = max((each.index.names for each in tables.values()), key=len)
    padded = {
        prefix.removesuffix("."): each.set_index(pd.Index([""] * len(each), name=levels[-1]), append=True)
        if each.index.nlevels < len(levels)
        else each
        for prefix, each in tables.items()
    }
    return pd.concat(padded, names=[role])


def share_out(given: Mapping[str, Any] | None, known: Mapping[str, Collection[str]], kind: str) -> dict[str, dict]:
    """For each part, the settings that it knows. Some part must know each."""
    require_known(kind, given or (), [name for names in known.values() for name in names])
    return {
        prefix: {key: value for key, value in (given or {}).items() if key in names} for prefix, names in known.items()
    }


def choose_prefix(prefixes: Collection[str], name: str | None, role: str) -> str:
    """That of the part with this name, or else of the first."""
    if name is None or "" in prefixes or not prefixes:
        return next(iter(prefixes), "")
    require_known(role, [name], [each.removesuffix(".") for each in prefixes])
    return f"{name}."
