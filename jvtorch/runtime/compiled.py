"""Compile a tensor function ahead of time, and keep the result on disk.

`torch.compile` traces its function again in every process, which takes longer than most fits.
A saved kernel needs no tracing, and serves every size of data.
"""

import gc
import hashlib
import os
import platform
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import torch
from platformdirs import user_cache_path
from torch import Tensor
lazy from torch._subclasses import FakeTensorMode
lazy from torch.fx.experimental.proxy_tensor import make_fx
lazy from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from jvtorch.errors import first_line
from jvtorch.runtime.packages import Package, load_package, save_package
from jvtorch.runtime.tensors import list_tensors, map_tensors
from jvtorch.runtime.triton_kernels import load_kernels, save_kernels

type Function = Callable[..., Sequence[Tensor]]
# Sizes to trace with: distinct, so that no two axes are taken for one, and typical, to guide the code generator.
EXAMPLE_SIZES = {"c": 8, "n": 1000, "k": 11, "p": 23, "r": 29, "m": 31, "z": 37, "s": 41, "i": 13, "j": 17}
LENGTH_AXES = ["m", *map(chr, range(256, 320))]  # for arguments that have many lengths
EXAMPLE_SIZES |= {"e": 19, "d": 43, "t": 7} | {axis: size for size, axis in enumerate(LENGTH_AXES[1:], 44)}
MANY_SUBJECTS = 16_384  # on a GPU, sums over so many are split another way

_loaded: dict[Path, Package] = {}


def cache_directory() -> Path:
    """Where compiled kernels are kept: `JVTORCH_CACHE`, or the user's cache folder."""
    return Path(os.environ.get("JVTORCH_CACHE") or user_cache_path("jvtorch"))


class Kernel(NamedTuple):
    """A function to compile, and the kind of arguments that it takes. It holds no data."""

    function: Function
    arguments: tuple[Any, ...]  # with meta tensors of the example sizes
    axes: Sequence[str]
    device: torch.device

    @classmethod
    def of(cls, function: Function, arguments: tuple[Any, ...], axes: Sequence[str]) -> Kernel:
        """`arguments` are nested tuples of tensors and constants.

        `axes` spells out the axes of their tensors, a letter for a size that may vary and a dot for one that may not.
        """
        tensors, sizes = list_tensors(arguments), EXAMPLE_SIZES
        shapes = [list(zip(word, tensor.shape, strict=True)) for tensor, word in zip(tensors, axes, strict=True)]
        if tensors[0].is_cuda and any(dict(shape).get("n", 0) >= MANY_SUBJECTS for shape in shapes):
            sizes = sizes | {"n": 4 * MANY_SUBJECTS}
        examples = ([sizes.get(axis, size) for axis, size in shape] for shape in shapes)
        blank = map_tensors(lambda tensor: tensor.new_empty(next(examples), device="meta"), arguments)
        return cls(function, blank, axes, tensors[0].device)

    @property
    def path(self) -> Path:
        """Of its package in the cache."""
        signature = self.function.__qualname__, map_tensors(lambda each: (each.shape, each.dtype), self.arguments)
        key = hashlib.sha256(repr((signature, _platform(self.device))).encode()).hexdigest()[:32]
        return cache_directory() / f"{key}.pt2"

    @property
    def failure(self) -> str | None:
        """Why the last build failed, if it did."""
        note = self.path.with_suffix(".failed")
        return note.read_text() if note.exists() else None

    def load(self, announce: Callable[[], None]) -> Function:
        """The compiled function. `announce` is called before a slow, uncached build."""
        if (path := self.path) not in _loaded:
            load = load_kernels if self.device.type == "cuda" else load_package
            try:
                _loaded[path] = load(path)
            except OSError, RuntimeError, AssertionError, BadZipFile:
                announce()
                self.build()
                _loaded[path] = load(path)
        run, listed = _loaded[path], dict[int, tuple[Any, list[Tensor]]]()

        def call(*values: Any) -> Sequence[Tensor]:
            first, second, *others = values
            if isinstance(second, Tensor):
                return run(_flat(values))
            if id(second) not in listed:  # a chunk of subjects, which comes again and again
                listed[id(second)] = second, _flat(second)
            return run([*_flat(first), *listed[id(second)][1], *_flat(tuple(others))])

        return call

    def build(self) -> None:
        """Put its package in the cache, or else the `failure`."""
        note = self.path.with_suffix(".failed")
        note.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        try:
            with _without_collecting():
                _build(self)
        except Exception as error:
            with suppress(OSError):
                note.write_text(first_line(error))
            raise
        note.unlink(missing_ok=True)


def _flat(tree: object) -> list[Tensor]:
    return list(map(Tensor.contiguous, list_tensors(tree)))


@cache
def _platform(device: torch.device) -> tuple[str | None, ...]:
    """All else that a kernel depends on. Clusters share one home folder among unlike machines."""
    # The whole package, so that no list of files can fall out of step with what a kernel calls.
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.cpu.get_capabilities()
    # A GPU's kernel names the card that it runs on.
    return hashlib.sha256(source).hexdigest(), torch.__version__, platform.system(), repr((hardware, device))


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


def _build(kernel: Kernel) -> None:
    def flat_function(*flat: Tensor) -> Sequence[Tensor]:
        remaining = iter(flat)
        return kernel.function(*map_tensors(lambda _: next(remaining), kernel.arguments))

    examples = [torch.ones_like(each, device=kernel.device) for each in list_tensors(kernel.arguments)]
    path, spelled, mode = kernel.path, kernel.axes, FakeTensorMode(shape_env=ShapeEnv())
    symbolic = [
        mode.from_tensor(
            example,
            symbolic_context=StatelessSymbolicContext(
                [DimDynamic.STATIC if axis == "." else DimDynamic.DUCK for axis in word]
            ),
        )
        for example, word in zip(examples, spelled, strict=True)
    ]
    # Forking a card's generator would start CUDA, even for a fit on the CPU.
    own_random = torch.random.fork_rng([kernel.device] * (kernel.device.type == "cuda"))
    with warnings.catch_warnings(action="ignore"), own_random, tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        # The compiler cannot see through autograd, so first record the backward pass as plain operations.
        graph = make_fx(flat_function, tracing_mode="symbolic")(*symbolic)
        graph.graph.eliminate_dead_code()
        graph.recompile()
        draft = Path(scratch) / path.name
        if kernel.device.type == "cuda":
            save_kernels(graph, symbolic, draft)
        else:
            save_package(graph, examples, spelled, draft)
        draft.replace(path)
