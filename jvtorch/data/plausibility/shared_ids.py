"""Different people under one id. Their difference would pass for one subject's variance."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from jvtorch.data.cohort import Cohort
from jvtorch.data.frames import SHARED_IDS
from jvtorch.data.plausibility.naming import name_subjects
from jvtorch.data.plausibility.repeats import SAMPLED_VISITS, codes
from jvtorch.formulas.specification import Specification

LEAST_PAIRS = 10
LEAST_SHARERS = 20  # the mean of a group with fewer subjects is largely their own level
BLOCK_GAP = 20  # rows of other subjects
SITE = re.compile(r"(site|cent(er|re)|clinic|hospital|cohort|study|country)([ _.]?(id|no|name|code))?", re.IGNORECASE)


def id_doubts(model: Specification, cohort: Cohort, frame: pd.DataFrame) -> Iterator[str]:
    """Look for a way to split ids into people: by a column, by blocks of rows, or by visits at one time."""
    tables = cohort.tables
    visits = np.flatnonzero(tables.owner % -(-len(tables.owner) // SAMPLED_VISITS) == 0)
    time = tables.visits[model.time].to_numpy()[visits] if model.time else np.full(len(visits), np.nan)
    # Visits at one time go in random order, since that of the tables follows the marker.
    order = np.lexsort([np.random.default_rng(0).random(len(visits)), time, tables.owner[visits]])
    visits, time = visits[order], time[order]
    owner, rows = tables.owner[visits], tables.rows[visits]
    follows = owner[1:] == owner[:-1]
    if not follows.any():
        return
    fixed, marker = cohort.fixed.numpy()[visits], cohort.marker.numpy()[visits]
    residual = marker - fixed @ np.linalg.lstsq(fixed, marker)[0]
    at_once = follows & (time[1:] == time[:-1])

    def doubt(sign: str, places: np.ndarray) -> str:
        named = name_subjects(cohort.ids[owner[places]])
        return (
            f"Some values of {model.subject!r} seem to stand for more than one person: {sign} ({named}). {SHARED_IDS}"
        )

    for name, (_, column) in zip(frame.columns, codes(frame, rows).items(), strict=True):
        if name in (model.time, *model.marker_response.variables):
            continue
        if len(found := _two_values_at_once(str(name), column.to_numpy(), owner, at_once)):
            yield doubt(f"they have two values of {name!r} at one time", found)
            return
        if len(found := _strangers(column.to_numpy(), owner, residual)):
            yield doubt(f"their markers under one {name!r} are unrelated to those under another", found)
            return
    if len(found := _strangers(_blocks(owner, rows, time), owner, residual)):
        yield doubt("their rows come in separate blocks, with unrelated markers", found)
    elif len(found := _two_series(owner, at_once, residual)):
        yield doubt(f"unlike the rest, they have two markers far apart at each {model.time!r}", found)
    elif _unrelated(residual, owner, at_once, follows & ~at_once & np.isin(owner[1:], owner[1:][at_once])):
        yield doubt(f"their markers at the same {model.time!r} are unrelated", np.flatnonzero(at_once))


def _two_values_at_once(name: str, column: np.ndarray, owner: np.ndarray, at_once: np.ndarray) -> np.ndarray:
    """The visits at which a column differs at one time, if it names a site, or is a trait of all other subjects."""
    changes = (column[1:] != column[:-1]) & (column[1:] >= 0) & (column[:-1] >= 0)
    found = np.flatnonzero(at_once & changes)
    if not len(found) or SITE.fullmatch(name):
        return found
    others = ~np.isin(owner, owner[found]) & (column >= 0)
    pairs = others[1:] & (owner[1:] == owner[:-1])
    is_trait = pairs.sum() >= 5 * LEAST_PAIRS and not changes[pairs].any() and np.ptp(column[others]) > 0
    return found if is_trait else found[:0]


def _two_series(owner: np.ndarray, at_once: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """The paired visits of subjects with many, if most have none, and if pairs differ by more than replicates could."""
    pairs = np.bincount(owner[1:], at_once)[owner[1:]]
    paired = at_once & (pairs >= np.maximum(3, np.bincount(owner)[owner[1:]] / 4))
    ordinary, step = (owner[1:] == owner[:-1]) & (pairs == 0), np.abs(np.diff(residual))
    if not paired.any() or ordinary.sum() < max(paired.sum(), 5 * LEAST_PAIRS):
        return owner[:0]
    is_far = step[paired].mean() > (1.1 + 2 / paired.sum() ** 0.5) * step[ordinary].mean()
    return np.flatnonzero(paired & is_far)


def _blocks(owner: np.ndarray, rows: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Number each subject's runs of rows in the user's frame. A run ends where the id changes or time goes back."""
    order = np.lexsort([rows, owner])
    starts = np.append(False, (np.diff(rows[order]) > BLOCK_GAP) | (np.diff(time[order]) < 0))
    run = pd.Series(starts.cumsum())
    return (run - run.groupby(owner[order]).transform("first")).to_numpy()[order.argsort()]


def _strangers(group: np.ndarray, owner: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """The visits at which `group` splits a subject into series that have nothing to do with each other."""
    order = np.lexsort([group, owner])
    order = order[group[order] >= 0]
    group, owner, residual = group[order], owner[order], residual[order]
    follows = owner[1:] == owner[:-1]
    across = follows & (group[1:] != group[:-1])
    within = follows & ~across & np.isin(owner[1:], owner[1:][across])
    if across.sum() < LEAST_PAIRS or within.sum() < 2 * across.sum():
        return order[:0]
    is_shared = pd.Series(owner).groupby(group).transform("nunique").to_numpy() >= LEAST_SHARERS
    centred = residual - is_shared * pd.Series(residual).groupby(group).transform("mean").to_numpy()
    follows_marker = centred.var() < 0.75 * residual.var()  # such as a diagnosis made from it
    return order[1:][across] if not follows_marker and _unrelated(centred, owner, across, within) else order[:0]


def _unrelated(residual: np.ndarray, owner: np.ndarray, across: np.ndarray, within: np.ndarray) -> bool:
    """Whether the neighbouring pairs `across` are uncorrelated, though the pairs `within` are clearly correlated."""
    if min(across.sum(), within.sum()) < LEAST_PAIRS:
        return False
    ranks = pd.Series(residual).rank().to_numpy()
    with np.errstate(invalid="ignore", divide="ignore"):
        apart, together = (np.corrcoef(ranks[1:][pairs], ranks[:-1][pairs])[0, 1] for pairs in (across, within))
    error = (1 / across.sum() + 1 / within.sum()) ** 0.5
    chance = max(0.05, 2.5 / len(np.unique(owner[1:][across])) ** 0.5)
    return bool(abs(apart) < chance and together - apart > max(0.15, 4 * error))
