"""Record the operations of one call, backward pass included, as a program that can be compiled.

What the function closes over becomes an input, so one program serves any data of the same shapes. torch's own tracers
would do, but importing them takes longer than a small fit.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, override

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from jvtorch.runtime.tensors import list_tensors

ARITHMETIC = ("add", "sub", "rsub", "mul", "div")  # whose plain numbers may come from the data


def _solve_triangular(matrix: Tensor, right: Tensor, *, upper: bool) -> Tensor:
    """By substitution, since a compiled package cannot call torch's."""
    rows: dict[int, Tensor] = {}
    for row in range(matrix.shape[-1])[:: -1 if upper else 1]:
        known = sum(matrix[..., row, column, None] * each for column, each in rows.items())
        rows[row] = (right[..., row, :] - known) / matrix[..., row, row, None]
    return torch.stack([rows[row] for row in sorted(rows)], -2)


def _digamma(positive: Tensor) -> Tensor:
    """For the same reason: by its asymptotic series, twelve steps further on."""
    far = positive + 12
    square = far**-2
    series = square * (1 / 12 - square * (1 / 120 - square * (1 / 252 - square / 240)))
    return far.log() - 0.5 / far - series - sum(1 / (positive + step) for step in range(12))


# Products this small are quicker fused than through BLAS, and a constant's strides are not kept.
REWRITTEN: dict[str, Callable[..., Tensor]] = {
    "mm": lambda left, right: (left[..., None] * right[..., None, :, :]).sum(-2),
    "mv": lambda matrix, vector: (matrix * vector).sum(-1),
    "addmm": lambda start, left, right: start + REWRITTEN["mm"](left, right),
    "linalg_solve_triangular": _solve_triangular,
    "digamma": _digamma,
    "view": torch.reshape,
    "_unsafe_view": torch.reshape,
}
REWRITTEN["bmm"] = REWRITTEN["mm"]


class Value(NamedTuple):
    """An input, or the result of an earlier step."""

    number: int


class Constant(NamedTuple):
    """A stretch of the constants, which are kept end to end in float64."""

    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Step(NamedTuple):
    """One of torch's operations."""

    name: str
    overload: str
    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]


class Program(NamedTuple):
    """It holds no data."""

    steps: tuple[Step, ...]
    outputs: tuple[Value | Constant, ...]


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.values, self.steps, self.constants, self.size = list(inputs), list[Step](), list[Tensor](), 0
        self.numbers = {id(each): number for number, each in enumerate(inputs)}  # `values` keeps the ids from reuse

    @classmethod
    @override
    def _should_skip_dynamo(cls) -> bool:
        return False  # or it would be imported

    def refer(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return tuple(map(self.refer, item))
        if not isinstance(item, Tensor):
            return item
        if id(item) in self.numbers:
            return Value(self.numbers[id(item)])
        self.constants.append(item.detach().flatten().double().clone())
        self.size += item.numel()
        return Constant(self.size - item.numel(), tuple(item.shape), item.dtype)

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options, (name, overload) = options or {}, operation.__name__.split(".")
        given = [
            each for item in (*arguments, *options.values()) for each in (item if isinstance(item, list) else [item])
        ]
        result = operation(*arguments, **options)
        if name == "_linalg_check_errors" or not any(id(each) in self.numbers for each in given):
            return result
        made = list_tensors(tuple(result) if isinstance(result, list) else result)
        if not made or (operation._schema.is_mutable and id(arguments[0]) not in self.numbers):
            raise RuntimeError(f"{name} cannot be recorded.")
        if name in ARITHMETIC:
            overload = ""
            arguments = [torch.tensor(each, dtype=torch.float64) if type(each) is float else each for each in arguments]
        self.steps.append(Step(name, overload, self.refer(arguments), self.refer([*options.items()])))
        self.numbers |= {id(each): number for number, each in enumerate(made, len(self.values))}
        self.values += made
        return result


def record(function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> tuple[Tensor, Program]:
    """The first two arguments of `run_program`. `function` must not branch on the values of its inputs."""
    with _Recorder(inputs) as recorder:
        results = function(*inputs)
    outputs = recorder.refer(results)
    return torch.cat(recorder.constants), Program(tuple(recorder.steps), outputs)


def run_program(constants: Tensor, program: Program, *inputs: Tensor) -> list[Tensor]:
    """What the recorded function gives for these inputs."""
    values = list(inputs)

    def fetch(item: Any) -> Any:
        if isinstance(item, Value):
            return values[item.number]
        if isinstance(item, Constant):
            return constants[item.start : item.start + math.prod(item.shape)].view(item.shape).to(item.dtype)
        return list(map(fetch, item)) if isinstance(item, tuple) else item

    for name, overload, arguments, options in program.steps:
        operation = getattr(torch.ops.aten, name)
        operation = REWRITTEN.get(name) or (getattr(operation, overload) if overload else operation)
        result = operation(*fetch(arguments), **dict(fetch(options)))
        values += list_tensors(tuple(result) if isinstance(result, list) else result)
    return [fetch(each).clone(memory_format=torch.contiguous_format) for each in program.outputs]
