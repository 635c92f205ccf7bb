"""Figures. Each function returns a matplotlib figure; `figure.savefig(path)` writes it.

`labels` gives columns their names and units, as in `{"sbp": "SBP (mmHg)"}`. Where a figure shows one marker or
outcome of several, `marker` and `outcome` name it; by default it is the first.
"""

from jvtorch.report.check_plots import calibration, checks, prior_check, traces
from jvtorch.report.data_plots import missingness, spaghetti
from jvtorch.report.effect_plots import effects, fitted, forest, subject_effects
from jvtorch.report.marker_plots import transform
from jvtorch.report.prediction_plots import risk_history, survival

__all__ = [
    "calibration",
    "checks",
    "effects",
    "fitted",
    "forest",
    "missingness",
    "prior_check",
    "risk_history",
    "spaghetti",
    "subject_effects",
    "survival",
    "traces",
    "transform",
]
