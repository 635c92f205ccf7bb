"""Spread independent pieces of work over the cores.

The pieces, and the order of their results, never depend on the number of threads, so neither does any number.
torch's own threads would split each operation instead, which gains little on cache-sized arrays, changes how sums
round, and spins while other work holds a core.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

import torch

MOST_THREADS = 8  # a tenth or so of each piece is Python, which runs on one thread at a time
_pool: ContextVar[tuple[ThreadPoolExecutor | None, int]] = ContextVar("pool", default=(None, 1))


@contextmanager
def own_threads() -> Iterator[None]:
    """Trade torch's threads for as many that serve `in_threads`."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    torch.set_num_threads(1)
    count = min(threads, MOST_THREADS)
    pool = ThreadPoolExecutor(count, "jvtorch", torch.set_num_threads, (1,))
    token = _pool.set((pool, count))
    try:
        yield
    finally:
        _pool.reset(token)
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def thread_count() -> int:
    """How many threads `in_threads` has."""
    return _pool.get()[1]


def in_threads[Piece, Found](function: Callable[[Piece], Found], pieces: Iterable[Piece]) -> Iterator[Found]:
    """`map`, inside `own_threads`. `function` must not rely on the caller's grad mode or use a shared generator."""
    pool, listed = _pool.get()[0], list(pieces)
    return map(function, listed) if pool is None or len(listed) < 2 else pool.map(function, listed)
