"""Compile a tensor function ahead of time, and keep the result on disk.

`torch.compile` traces its function again in every process, which takes longer than most fits. An
AOTInductor package loads in milliseconds and serves every size of data.
"""

import gc
import hashlib
import os
import platform
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import torch
from platformdirs import user_cache_path
from torch import Tensor
lazy from torch._inductor import aoti_compile_and_package
lazy from torch._subclasses import FakeTensorMode
lazy from torch.fx.experimental.proxy_tensor import make_fx
lazy from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from jvtorch.runtime.packages import Package, load_package
from jvtorch.runtime.tensors import list_tensors, map_tensors

type Function = Callable[..., Sequence[Tensor]]
# Sizes to trace with: distinct, so that no two axes are taken for one, and typical, to guide the code generator.
EXAMPLE_SIZES = {"c": 8, "n": 1000, "k": 11, "p": 23, "r": 29, "m": 31, "z": 37, "s": 41, "i": 13, "j": 17}
LENGTH_AXES = ["m", *map(chr, range(256, 320))]  # for arguments that have many lengths
EXAMPLE_SIZES |= {"e": 19, "d": 43, "t": 7} | {axis: size for size, axis in enumerate(LENGTH_AXES[1:], 44)}
OPTIONS = {
    "cpp.enable_floating_point_contract_flag": "fast",
    "cpp.threads": 1,
    "cpp.enable_tiling_heuristics": False,
    "aot_inductor.precompile_headers": False,
}

_loaded: dict[Path, Package] = {}


def cache_directory() -> Path:
    """Where compiled kernels are kept: `JVTORCH_CACHE`, or the user's cache folder."""
    return Path(os.environ.get("JVTORCH_CACHE") or user_cache_path("jvtorch"))


def compile_function(
    function: Function, arguments: tuple[Any, ...], axes: Sequence[str], announce: Callable[[], None]
) -> Function:
    """Return `function`, compiled for arguments like these.

    `arguments` are nested tuples of tensors and constants. `axes` spells out the axes of their tensors,
    a letter for a size that may vary and a dot for one that may not. `announce` is called before a slow,
    uncached compilation.
    """
    tensors = list_tensors(arguments)
    examples = [
        tensor.new_ones([EXAMPLE_SIZES.get(axis, size) for axis, size in zip(word, tensor.shape, strict=True)])
        for tensor, word in zip(tensors, axes, strict=True)
    ]
    descriptions = iter([(example.shape, example.dtype) for example in examples])
    signature = (function.__qualname__, map_tensors(lambda _: next(descriptions), arguments))
    key = hashlib.sha256(repr((signature, _platform(tensors[0].device))).encode()).hexdigest()[:32]
    path = cache_directory() / f"{key}.pt2"

    def flat_function(*flat: Tensor) -> Sequence[Tensor]:
        remaining = iter(flat)
        return function(*map_tensors(lambda _: next(remaining), arguments))

    if path not in _loaded:
        try:
            _loaded[path] = load_package(path, tensors[0].device)
        except OSError, RuntimeError, BadZipFile:
            announce()
            with _without_collecting():
                _build(flat_function, examples, axes, path)
            _loaded[path] = load_package(path, tensors[0].device)
    run = _loaded[path]
    return lambda *values: run([tensor.contiguous() for tensor in list_tensors(values)])


@cache
def _platform(device: torch.device) -> tuple[str, ...]:
    """All else that a kernel depends on. Clusters share one home folder among unlike machines."""
    # The whole package, so that no list of files can fall out of step with what a kernel calls.
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.cpu.get_capabilities()
    return hashlib.sha256(source).hexdigest(), torch.__version__, platform.system(), repr(hardware)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Tracing makes millions of objects that stay alive, which the garbage collector would keep searching."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _build(function: Function, examples: list[Tensor], spelled: Sequence[str], path: Path) -> None:
    mode = FakeTensorMode(shape_env=ShapeEnv())
    symbolic = [
        mode.from_tensor(
            example,
            symbolic_context=StatelessSymbolicContext(
                [DimDynamic.STATIC if axis == "." else DimDynamic.DUCK for axis in word]
            ),
        )
        for example, word in zip(examples, spelled, strict=True)
    ]
    varying = [{index: torch.export.Dim.DYNAMIC for index, axis in enumerate(word) if axis != "."} for word in spelled]
    # Trial compilations take seconds, and only AMX is too new for some compilers that can build torch's headers.
    trust = {} if torch.cpu.get_capabilities().get("amx_tile") else {"cpp.vec_isa_ok": True}
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with warnings.catch_warnings(), torch.random.fork_rng(), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        warnings.simplefilter("ignore")
        # Export cannot see through autograd, so first record the backward pass as plain operations.
        graph = make_fx(function, tracing_mode="symbolic")(*symbolic)
        graph.graph.eliminate_dead_code()
        graph.recompile()
        program = torch.export.export(graph, tuple(examples), dynamic_shapes=tuple(varying))
        package = Path(scratch) / path.name
        aoti_compile_and_package(program, package_path=str(package), inductor_configs=OPTIONS | trust)
        package.replace(path)
