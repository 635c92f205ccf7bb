"""Walk the tensors inside nested tuples and inside dataclasses that say so, and put tensors on a device."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor


class HoldsTensors:
    """Marks a dataclass for `map_tensors` to go into."""


def map_tensors[Tree](function: Callable[[Tensor], Any], tree: Tree) -> Tree:
    """Copy `tree` with `function` applied to each tensor in it."""
    node: Any = tree
    if isinstance(node, Tensor):
        node = function(node)
    elif isinstance(node, tuple):
        items = [map_tensors(function, item) for item in node]
        node = type(node)(*items) if hasattr(node, "_fields") else tuple(items)
    elif isinstance(node, HoldsTensors):
        node = replace(node, **{each.name: map_tensors(function, getattr(node, each.name)) for each in fields(node)})  # type: ignore[type-var,arg-type]
    return node


def list_tensors(tree: object) -> list[Tensor]:
    """The tensors of `tree`, in the order that `map_tensors` visits them."""
    if isinstance(tree, tuple):
        return [tensor for item in tree for tensor in ([item] if type(item) is Tensor else list_tensors(item))]
    return [tree] if isinstance(tree, Tensor) else []


def to_device[Tree](tree: Tree, device: torch.device | None) -> Tree:
    """Copy `tree` with its tensors on a device."""
    return map_tensors(lambda tensor: tensor.to(device), tree)


def filled(numbers: Sequence[float], like: Tensor) -> Tensor:
    """A short vector of constants. A GPU writes them itself, since a CUDA graph cannot record a copy from the host."""
    if like.device.type == "cpu":
        return like.new_tensor(numbers)
    return torch.stack([like.new_full((), number) for number in numbers])
