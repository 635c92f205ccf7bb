"""Choose a device, and keep a run apart from the caller's torch settings."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import torch

from jvtorch.errors import InputError
from jvtorch.runtime.threads import own_threads


def choose_device(name: str | torch.device) -> torch.device:
    """`"auto"` takes CUDA where there is one. Asking for a device that is missing is an error."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError, TypeError:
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
    """Run on our own threads, making tensors on the CPU, outside inference mode."""
    # Once glibc has freed a block this large, it stops handing each chunk's arrays back to the system,
    # where faulting them in again takes up to two thirds of a gradient's time.
    torch.empty(30_000_000, dtype=torch.uint8, device="cpu")
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with own_threads(), torch.inference_mode(False), on_cpu, _whole_products():
        yield


@contextmanager
def _whole_products() -> Iterator[None]:
    """The caller may have let float32 products round to TF32 or bfloat16."""
    settings = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, overall = [each.fp32_precision for each in settings], "highest"
    with suppress(RuntimeError):  # raised once those have been set one by one
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for each, precision in zip(settings, before, strict=True):
            each.fp32_precision = precision


def default_workers(name: str | torch.device) -> int:
    """A process for each core. On a GPU each would open a context of its own, so there it is one."""
    return 1 if choose_device(name).type == "cuda" else os.process_cpu_count() or 1
