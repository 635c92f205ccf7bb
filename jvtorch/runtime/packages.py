"""Load an AOTInductor package as a function of a list of tensors."""

import ctypes
import os
import tempfile
import zipfile
from collections.abc import Callable
from ctypes import byref, c_char_p, c_size_t, c_void_p, py_object
from pathlib import Path

import torch
from torch import Tensor

from jvtorch.runtime.threads import MOST_THREADS

type Package = Callable[[list[Tensor]], list[Tensor]]

_address = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


def load_package(path: Path, device: torch.device) -> Package:
    """Raises OSError, RuntimeError or BadZipFile if it is absent or damaged."""
    with zipfile.ZipFile(path) as archive:
        if device.type == "cpu":
            return _Library(archive, path.parent)
    # The public loader wraps this one, and first spends seconds importing the compiler.
    loader = torch._C._aoti.AOTIModelPackageLoader
    # Its single-threaded mode uses no CUDA events, which a CUDA graph could not record.
    return loader(str(path), "model", True, 1, -1 if device.index is None else device.index).run


class _Library:
    """Calls the package through AOTInductor's C interface, since torch's loader keeps other threads from running."""

    def __init__(self, archive: zipfile.ZipFile, cache: Path) -> None:
        (member,) = (name for name in archive.namelist() if name.endswith((".so", ".pyd")))
        # Clusters often forbid running code from the temporary folder.
        with tempfile.TemporaryDirectory(
            dir=cache if os.access(cache, os.W_OK) else None, ignore_cleanup_errors=True
        ) as folder:
            self.library = ctypes.CDLL(archive.extract(member, folder))
        self.container, self.outputs = c_void_p(), c_size_t()
        self._call("CreateWithDevice", byref(self.container), c_size_t(MOST_THREADS), b"cpu", None)
        self._call("GetNumOutputs", self.container, byref(self.outputs))

    def _call(self, name: str, *arguments: object) -> None:
        if getattr(self.library, f"AOTInductorModelContainer{name}")(*arguments):
            raise RuntimeError(f"The compiled kernel failed in {name}.")

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        # The library frees the handles that it is given, and torch those that come back.
        handles = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(tensors)
        inputs = (c_void_p * len(handles))(*[_address(handle, None) for handle in handles])
        outputs = (c_void_p * self.outputs.value)()
        self._call("Run", self.container, inputs, c_size_t(len(inputs)), outputs, self.outputs, None, None)
        return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs([_capsule(each, None, None) for each in outputs])
