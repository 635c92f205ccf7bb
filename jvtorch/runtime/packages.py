"""Compile for a CPU as an AOTInductor package, which loads in milliseconds."""

import ctypes
import logging
import os
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p, py_object
from pathlib import Path

import torch
from torch import Tensor
lazy from torch._inductor import aoti_compile_and_package
lazy from torch._inductor.cpp_builder import is_gcc

from jvtorch.runtime.threads import MOST_THREADS

type Package = Callable[[list[Tensor]], list[Tensor]]
OPTIONS = {
    "cpp.enable_floating_point_contract_flag": "fast",
    "cpp.threads": 1,
    "cpp.vec_exp_u20": True,
    "cpp.sqrt_without_errno": True,
    "cpp.enable_tiling_heuristics": False,
    "aot_inductor.precompile_headers": False,
}
# An eighth faster: logarithms to 3.5 units in the last place, not 1, and long chains of operations interleaved.
FLAGS = [f"-DSleef_logf{width}_u10=Sleef_logf{width}_u35" for width in (8, 16)]
GCC_FLAGS = ["-fschedule-insns", "-fsched-pressure"]

_address = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


def save_package(graph: torch.fx.GraphModule, examples: Sequence[Tensor], axes: Sequence[str], path: Path) -> None:
    """`axes` are those of `Kernel.of`."""
    varying = [{index: torch.export.Dim.DYNAMIC for index, axis in enumerate(word) if axis != "."} for word in axes]
    # Trial compilations take seconds, and only AMX is too new for some compilers that can build torch's headers.
    trust = {} if torch.cpu.get_capabilities().get("amx_tile") else {"cpp.vec_isa_ok": True}
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it warns on a CPU that CUDA is absent
    program = torch.export.export(graph, tuple(examples), dynamic_shapes=tuple(varying))
    flags = {"cpp.extra_cflags": FLAGS + GCC_FLAGS * is_gcc()}
    aoti_compile_and_package(program, package_path=str(path), inductor_configs=OPTIONS | trust | flags)


def load_package(path: Path) -> Package:
    """Raises OSError, RuntimeError or BadZipFile if it is absent or damaged."""
    with zipfile.ZipFile(path) as archive:
        return _Library(archive, path.parent)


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
