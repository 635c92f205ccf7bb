"""The command line's TOML files."""

import re
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from jvtorch.data.files.reader import OPTION_TYPES, from_wide, read
from jvtorch.errors import InputError, require_known
lazy from jvtorch.formulas.composite import Model

POOL = 2000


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
    if "data" in sections and isinstance(subject := config.get("model", {}).get("subject"), str):
        config.setdefault("data", {}).setdefault("subject", subject)  # so that `missing` spares the ids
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
    if isinstance(subjects, dict):
        own = {name: value for name, value in options.items() if name == "subject"} | subjects
    else:  # codes by column are about the columns of one file
        own = {name: value for name, value in options.items() if not isinstance(value, dict)} | {"path": subjects}
    if not isinstance(own.get("path"), str):
        raise InputError('`subjects` is a path, or a section [data.subjects] with path = "..." and reader options.')
    return visits, read(folder / Path(own.pop("path")).expanduser(), **own)


def read_design(section: dict[str, Any], model: Model, folder: Path) -> pd.DataFrame:
    """The pool of subjects that a study draws from: a file's, or those of a regular schedule with random covariates."""
    if "path" in section:
        visits, subjects = read_data({"subject": model.subject} | section, folder, None)
        if subjects is not None:
            raise InputError("A study's [design] is one file, with the covariates beside the visits.")
        return visits
    require_known("key in [design]:", section, ("times", "covariates", "path"))
    times = section.get("times")
    if (
        not model.time
        or not isinstance(times, list)
        or not times
        or not all(isinstance(time, int | float) for time in times)
    ):
        raise InputError("[design] needs a `path`, or a list of `times` for the column that `time` names in [model].")
    random, people = np.random.default_rng(0), pd.DataFrame({model.subject: np.arange(POOL)})
    strata = (np.arange(POOL) + 0.5) / POOL
    for name, law in dict(section.get("covariates", {})).items():
        if isinstance(law, str) and (match := re.fullmatch(r"normal\(\s*(-?\d*\.?\d+)\s*,\s*(\d*\.?\d+)\s*\)", law)):
            values = float(match[1]) + float(match[2]) * ndtri(strata)
        elif (
            isinstance(law, dict)
            and all(isinstance(share, int | float) and share > 0 for share in law.values())
            and abs(sum(law.values()) - 1) < 1e-6
        ):
            values = np.array(list(law))[np.cumsum(list(law.values())).searchsorted(strata)]
        else:
            raise InputError(f"The covariate {name} must be 'normal(mean, sd)', or levels with shares that sum to 1.")
        people[name] = random.permutation(values)
    return people.merge(pd.DataFrame({model.time: times}), how="cross")
