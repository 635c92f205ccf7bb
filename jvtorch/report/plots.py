"""Figures. Each function returns a matplotlib figure; `figure.savefig(path)` writes it.

`labels` gives columns their names and units, as in `{"sbp": "SBP (mmHg)"}`.
"""

from jvtorch.report.check_plots import calibration, checks, prior_check, traces
from jvtorch.report.data_plots import missingness, spaghetti
from jvtorch.report.effect_plots import effects, fitted, odds_ratios, risk_history, subject_effects

__all__ = [
    "calibration",
    "checks",
    "effects",
    "fitted",
    "missingness",
    "odds_ratios",
    "prior_check",
    "risk_history",
    "spaghetti",
    "subject_effects",
    "traces",
]
