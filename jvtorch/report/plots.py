"""Figures. Each function returns a matplotlib figure; `figure.savefig(path)` writes it.

`labels` gives columns their names and units, as in `{"sbp": "SBP (mmHg)"}`.
"""

from jvtorch.report.check_plots import calibration, checks, prior_check, traces
from jvtorch.report.data_plots import missingness, spaghetti
from jvtorch.report.effect_plots import effects, fitted, forest, risk_history, subject_effects, survival
from jvtorch.report.marker_plots import transform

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
