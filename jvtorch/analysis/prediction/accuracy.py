"""How well predictions match outcomes."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logit

from jvtorch.analysis.table import Table
from jvtorch.errors import InputError, require_known
from jvtorch.fitting.wald import NORMAL_QUANTILE
from jvtorch.outcomes.binary import Binary
from jvtorch.outcomes.gaussian import GaussianOutcome
from jvtorch.outcomes.observations import Observations
from jvtorch.outcomes.regressions import regress
from jvtorch.values.columns import label


class Pairs(NamedTuple):
    """Outcomes beside their predictions, each (subjects,)."""

    outcome: np.ndarray
    predicted: np.ndarray
    weight: np.ndarray
    is_risk: bool


def read_pairs(predictions: pd.DataFrame) -> dict[str, Pairs]:
    """The pairs of a frame of predictions: under "", or under each outcome's name and each class against the rest."""
    named = [name.removesuffix("outcome") for name in map(str, predictions) if name.endswith(".outcome")]
    if not named:
        return _outcome_pairs(predictions)
    parts = {prefix: predictions.filter(regex=f"^{re.escape(prefix)}") for prefix in named}
    return {
        (prefix + level).removesuffix("."): pairs
        for prefix, part in parts.items()
        for level, pairs in _outcome_pairs(part.set_axis(part.columns.str.removeprefix(prefix), axis=1)).items()
    }


def _outcome_pairs(predictions: pd.DataFrame) -> dict[str, Pairs]:
    classes = {match[1]: name for name in predictions if (match := re.fullmatch(r"risk\[(.*)\]", str(name)))}
    names = classes or {"": "expected" if "expected" in predictions else "risk"}
    require_known("column", ["outcome", *names.values()], predictions.columns)
    known, pairs = predictions.dropna(subset=["outcome", *names.values()]), {}
    weight = known["weight"].to_numpy(float) if "weight" in known else np.ones(len(known))
    for level, name in names.items():
        outcome = (known["outcome"].map(label) == level if classes else known["outcome"]).to_numpy(float)
        pairs[level] = Pairs(outcome, known[name].to_numpy(float), weight, name != "expected")
        if name != "expected" and (set(outcome[weight > 0]) != {0, 1} or not known[name].between(0, 1).all()):
            raise InputError("Accuracy needs outcomes of both 0 and 1, and risks between 0 and 1.")
    return pairs


def accuracy(predictions: pd.DataFrame) -> pd.DataFrame:
    """Measures of accuracy with 95% intervals, from the column `outcome` and those of `predict`.

    For `risk`, or each `risk[class]` against the rest: AUC, Brier score and logistic calibration. A column `weight`
    allows for censoring. For `expected`: the squared and absolute errors, and linear calibration. Calibration is
    perfect at intercept 0 and slope 1. The AUC's standard error is DeLong's. With several outcomes, each column
    has its prefix, as in `death.outcome` and `death.risk`.
    """
    rows: dict[str, tuple[float, float]] = {}
    for level, pairs in read_pairs(predictions).items():
        measures = (_of_risks if pairs.is_risk else _of_numbers)(pairs) | _calibration(pairs)
        rows |= {f"{name}[{level}]" if level else name: values for name, values in measures.items()}
    table = Table(list(rows.values()), pd.Index(list(rows), name="measure"), ["estimate", "se"])
    table["2.5%"], table["97.5%"] = (table["estimate"] + sign * NORMAL_QUANTILE * table["se"] for sign in (-1, 1))
    shares = table.index.str.startswith(("AUC", "Brier score"))
    table.loc[shares] = table.loc[shares].clip(0, 1)
    return table.assign(**{name: predictions[name].iloc[0] for name in ("landmark", "horizon") if name in predictions})


def weighted_mean(values: np.ndarray, weight: np.ndarray) -> tuple[float, float]:
    """And its standard error."""
    mean, count = np.average(values, weights=weight), (weight > 0).sum()
    return mean, np.linalg.norm(weight * (values - mean)) / weight.sum() * np.sqrt(count / (count - 1 or np.nan))


def _of_risks(pairs: Pairs) -> dict[str, tuple[float, float]]:
    outcome, risk, weight, _ = pairs
    rank, shares = np.unique(risk, return_inverse=True)[1], []
    for own in (outcome == 1, outcome == 0):
        others = np.bincount(rank, weight * ~own) / weight[~own].sum()
        shares.append(weighted_mean((others.cumsum() - others / 2)[rank[own]], weight[own]))  # of those it outranks
    return {
        "AUC": (shares[0][0], np.hypot(shares[0][1], shares[1][1])),
        "Brier score": weighted_mean((risk - outcome) ** 2, weight),
    }


def _of_numbers(pairs: Pairs) -> dict[str, tuple[float, float]]:
    errors = pairs.outcome - pairs.predicted
    squared, se = weighted_mean(errors**2, pairs.weight)
    return {
        "root mean squared error": (squared**0.5, se / (2 * squared**0.5)),
        "mean absolute error": weighted_mean(abs(errors), pairs.weight),
    }


def _calibration(pairs: Pairs) -> dict[str, tuple[float, float]]:
    outcome, predicted, weight = (each[pairs.weight > 0] for each in pairs[:3])
    family, linear = (
        (Binary(), logit(predicted.clip(1e-12, 1 - 1e-12))) if pairs.is_risk else (GaussianOutcome(), predicted)
    )
    design = np.column_stack([np.ones_like(linear), linear])
    robust = None if pairs.is_risk and (weight == 1).all() else weight
    intercept = regress(family, design[:, :1], Observations.of(outcome, linear), robust)
    slope = regress(family, design, Observations.of(outcome), robust)
    return {
        "calibration intercept": (intercept[0][0, 0], intercept[1][0, 0]),
        "calibration slope": (slope[0][1, 0], slope[1][1, 0]),
    }
