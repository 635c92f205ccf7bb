"""Does how much a person's measurements fluctuate predict a later outcome? Start with `JointModel`."""

from jvtorch.errors import ConvergenceWarning, DataWarning, InputError, PriorWarning, Stopped

# Importing torch takes seconds, so each name is imported when it is first used.
lazy from jvtorch import examples
lazy from jvtorch.analysis.accuracy import accuracy
lazy from jvtorch.data.files import from_wide, read
lazy from jvtorch.fit import Fit, compare, load
lazy from jvtorch.model import JointModel
lazy from jvtorch.report import plots
lazy from jvtorch.studies import study

__version__ = "0.1.0"
__all__ = [
    "ConvergenceWarning",
    "DataWarning",
    "Fit",
    "InputError",
    "JointModel",
    "PriorWarning",
    "Stopped",
    "accuracy",
    "compare",
    "examples",
    "from_wide",
    "load",
    "plots",
    "read",
    "study",
]
