"""Share a cohort's subjects among the processes of torch.distributed.

The first process runs the whole fit. The others hold a shard each and answer its calls, so they need no data file,
no random numbers and no checkpoint, and a run resumes with any number of them.
"""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from inspect import ismethod
from typing import Any, cast

import torch
import torch.distributed as distributed
from torch import Tensor

from jvtorch.integrals.chunks import Announce, Chunked, count_batches
from jvtorch.runtime.tensors import to_device

CPU = torch.device("cpu")
_workers = 0  # the other processes, while this one leads them
_awaited = False  # whether they wait for its part of a sum, and so could hear no goodbye


def backend() -> str:
    """NCCL refuses two processes on one card."""
    has_own_card = torch.cuda.is_available() and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
    return "cpu:gloo,cuda:nccl" if has_own_card else "gloo"


@contextmanager
def launched() -> Iterator[bool]:
    """Join the group that torchrun started, if it did. Yields whether this process leads; the others have served."""
    global _workers
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        yield True
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    # The leader may read, compile or write its report for long between calls.
    distributed.init_process_group(backend(), timeout=timedelta(days=1))
    try:
        if distributed.get_rank() > 0:
            _serve()
            yield False
            return
        _workers = distributed.get_world_size() - 1
        try:
            yield True
        finally:
            _workers = 0
            with suppress(RuntimeError):  # from a worker that has died
                if not _awaited:
                    _exchange(None)
    finally:
        distributed.destroy_process_group()


def cohort_likelihood[Kind: Chunked](
    kind: type[Kind], model: Any, subjects: Any, device: torch.device, announce: Announce, shared: bool
) -> Kind:
    """A cohort's likelihood: if `shared`, over all the processes that were `launched`."""
    size, processes = len(subjects.visits), 1 + _workers
    if not shared or processes == 1 or size < 2 * processes:
        return kind(model, subjects, count_batches(size, device), device, announce)
    batches = count_batches(size // processes, device)
    owner = torch.arange(size) // batches % processes  # so that every shard has a part of every minibatch
    shards = [subjects.select(owner == rank).compact() for rank in range(processes)]
    _exchange(("start", (kind, model, batches, device.type)))
    distributed.scatter_object_list([None], [None, *shards[1:]])
    return cast(Kind, _Leader(kind(model, shards[0], batches, device, announce)))


def own_shard[Kind: Chunked](chunks: Kind) -> Kind:
    """This process's part of a `cohort_likelihood`."""
    return cast(Kind, chunks.shard) if isinstance(chunks, _Leader) else chunks


class _Leader:
    """The first shard. Each call goes to all of them, and one all-reduce sums their results."""

    def __init__(self, shard: Chunked) -> None:
        self.shard = shard

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.shard, name)
        return partial(_ask, found) if ismethod(found) else found


def _ask(method: Callable[..., Sequence[Tensor] | None], *arguments: Any) -> Sequence[Tensor] | None:
    global _awaited
    _awaited = True
    _exchange((method.__name__, arguments))
    results = method(*arguments)
    results = None if results is None else _total(results)
    _awaited = False
    return results


def _serve() -> None:
    """Answer the leader until it is done. Signals are the leader's to act on, which first saves the run."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    shard: Any = None
    while (message := _exchange(None)) is not None:
        name, arguments = message
        if name == "start":
            kind, model, batches, device = arguments
            distributed.scatter_object_list(received := [None])
            shard = kind(model, received[0], batches, torch.device(device))
        elif (results := getattr(shard, name)(*to_device(arguments, shard.device))) is not None:
            _total(results)


def _exchange(message: Any) -> Any:
    """The leader's message, in every process."""
    box = [to_device(message, CPU)]
    distributed.broadcast_object_list(box, device=CPU)
    return box[0]


def _total(results: Sequence[Tensor]) -> Sequence[Tensor]:
    flat = torch.cat([each.flatten() for each in results])
    distributed.all_reduce(flat)
    return [
        part.view_as(each) for part, each in zip(flat.split([each.numel() for each in results]), results, strict=True)
    ]
