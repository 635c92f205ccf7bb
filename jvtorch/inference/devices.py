"""Choose a device, and keep a run apart from the caller's torch settings."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar

import torch

from jvtorch.errors import InputError

SUBJECTS_PER_THREAD, MOST_THREADS = 4000, 8
_callers_threads: ContextVar[int] = ContextVar("threads")


def choose_device(name: str | torch.device) -> torch.device:
    """`"auto"` takes CUDA where there is one. Asking for a device that is missing is an error."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(
            f"The device {name!r} cannot be used. Choose 'auto', 'cpu', 'cuda' or 'cuda:N'; a fit needs float64."
        )
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"The device {name!r} is not available: torch sees {torch.cuda.device_count()} CUDA devices.")
    return device


@contextmanager
def isolated() -> Iterator[None]:
    """Run on one thread until `use_threads`, making tensors on the CPU, outside inference mode."""
    threads = torch.get_num_threads()
    token = _callers_threads.set(_callers_threads.get(threads))
    torch.set_num_threads(1)
    # Once glibc has freed a block this large, it stops handing each chunk's arrays back to the system,
    # where faulting them in again takes up to two thirds of a gradient's time.
    torch.empty(30_000_000, dtype=torch.uint8, device="cpu")
    try:
        with (
            torch.inference_mode(False),
            nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
        ):
            yield
    finally:
        torch.set_num_threads(threads)
        _callers_threads.reset(token)


def use_threads(subjects: int) -> int:
    """Inside `isolated`, take as many of the caller's threads as a cohort's size pays for. Returns their number."""
    if (available := _callers_threads.get(None)) is None:
        return 1
    threads = min(available, MOST_THREADS, max(1, subjects // SUBJECTS_PER_THREAD))
    torch.set_num_threads(threads)
    return threads
