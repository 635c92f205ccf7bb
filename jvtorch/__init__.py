"""Does how much a person's measurements fluctuate predict a later outcome? Start with `JointModel`."""

from jvtorch.errors import ConvergenceWarning, DataWarning, InputError, PriorWarning, Stopped
from jvtorch.version import __version__

# Importing torch takes seconds, so each name is imported when it is first used.
lazy from jvtorch import examples
lazy from jvtorch.analysis.prediction.accuracy import accuracy
lazy from jvtorch.data.files.reader import from_wide, read
lazy from jvtorch.fit import Fit, compare
lazy from jvtorch.model import JointModel, load
lazy from jvtorch.report import plots
lazy from jvtorch.studies import study

__all__ = [
    "ConvergenceWarning",
    "DataWarning",
    "Fit",
    "InputError",
    "JointModel",
    "PriorWarning",
    "Stopped",
    "__version__",
    "accuracy",
    "compare",
    "examples",
    "from_wide",
    "load",
    "plots",
    "read",
    "study",
]
