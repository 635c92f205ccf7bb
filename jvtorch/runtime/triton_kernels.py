"""Compile for a GPU with Triton, which pip installs with torch. An AOTInductor package would need the CUDA toolkit."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
lazy from torch._inductor import CompiledArtifact, standalone_compile

from jvtorch.runtime.packages import Package

# Timing would choose how each sum is split, and so how it rounds.
OPTIONS = {"deterministic": True}


def save_kernels(graph: torch.fx.GraphModule, symbolic: Sequence[Tensor], path: Path) -> None:
    """For a graph that was traced on these fake tensors. It must hold no tensor of its own."""
    with torch._guards.tracing(torch._guards.TracingContext(symbolic[0].fake_mode)):  # type: ignore[attr-defined]
        artifact = standalone_compile(
            graph, list(symbolic), dynamic_shapes="from_tracing_context", options={"config_patches": OPTIONS}
        )
    artifact.save(path=str(path))


def load_kernels(path: Path) -> Package:
    """Raises OSError, RuntimeError or AssertionError if the file is absent or damaged."""
    artifact = CompiledArtifact.load(path=str(path))
    return lambda tensors: artifact(*tensors)
