"""The command line's TOML files."""

import tomllib
from pathlib import Path
from typing import Any

import pandas as pd

from jvtorch.data.files import OPTION_TYPES, from_wide, read
from jvtorch.errors import InputError, require_known


def read_config(path: Path, sections: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    """Each of `sections` as a dictionary, empty where the file lacks it."""
    try:
        config = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot open the config {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"The config {path} is not valid TOML in UTF-8: {error}") from None
    require_known("config section", config, sections)
    for name, section in config.items():
        if not isinstance(section, dict):
            raise InputError(f"In the config, {name} must be a section: [{name}].")
    return {name: config.get(name, {}) for name in sections}


def read_data(section: dict[str, Any], folder: Path, override: Path | None) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """The visits and the subjects of a `[data]` section. Its paths are relative to `folder`."""
    require_known("key in [data]:", section, ["path", "subjects", "wide", *OPTION_TYPES])
    options = {name: value for name, value in section.items() if name in OPTION_TYPES}
    if override is None and not isinstance(section.get("path"), str):
        raise InputError('The config needs path = "..." under [data], or the command needs --data.')
    visits = read(override or folder / Path(section["path"]).expanduser(), **options)
    if (wide := section.get("wide")) is not None:
        if not isinstance(wide, dict):
            raise InputError("`wide` must be a section: [data.wide].")
        require_known("key in [data.wide]:", wide, ("columns", "time", "times"))
        visits = from_wide(visits, wide.get("columns", {}), wide.get("time", "wave"), wide.get("times"))
    if (subjects := section.get("subjects")) is None:
        return visits, None
    own = dict(subjects) if isinstance(subjects, dict) else {"path": subjects, **options}
    if not isinstance(own.get("path"), str):
        raise InputError('`subjects` is a path, or a section [data.subjects] with path = "..." and reader options.')
    return visits, read(folder / Path(own.pop("path")).expanduser(), **own)
