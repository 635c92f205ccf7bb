"""Does how much a person's measurements fluctuate predict a later outcome? Start with `JointModel`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jvtorch.errors import ConvergenceWarning, InputError, PriorWarning, Stopped

if TYPE_CHECKING:
    from jvtorch import examples
    from jvtorch.analysis.accuracy import accuracy
    from jvtorch.data.files import from_wide, read
    from jvtorch.fit import Fit, compare, load
    from jvtorch.model import JointModel
    from jvtorch.report import plots
    from jvtorch.studies import study

__version__ = "0.1.0"
__all__ = [
    "ConvergenceWarning",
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

# Importing torch takes seconds, so each name is imported when it is first used.
_HOMES = {
    "accuracy": "analysis.accuracy",
    "compare": "fit",
    "study": "studies",
    "JointModel": "model",
    "Fit": "fit",
    "load": "fit",
    "read": "data.files",
    "from_wide": "data.files",
}
_MODULES = {"examples": "examples", "plots": "report.plots"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"jvtorch.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(import_module(f"jvtorch.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jvtorch' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
