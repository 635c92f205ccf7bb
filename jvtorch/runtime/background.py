"""Compile kernels for later fits in a process of their own, which takes only idle time and may outlive this one."""

import os
import pickle
import platform
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import filelock

from jvtorch.runtime.compiled import Kernel, cache_directory

# It gives way before it imports torch.
BUILDER = "import os; getattr(os, 'nice', int)(19); from jvtorch.runtime.background import build_queued as go; go()"


def _queue() -> Path:
    """One for each machine and Python, whose builder could serve no other."""
    return cache_directory() / "queue" / f"{platform.node()}-{Path(sys.prefix).stat().st_ino}"


def _lock() -> filelock.BaseFileLock:
    return filelock.FileLock(_queue() / "lock", timeout=0)


def build_later(kernels: Iterable[Kernel]) -> None:
    """Queue them, and start the builder unless it is at work. A cache that cannot be written only costs speed."""
    with suppress(OSError):  # which a lock that is held raises too
        cache_directory().mkdir(parents=True, exist_ok=True, mode=0o700)
        _queue().mkdir(parents=True, exist_ok=True, mode=0o700)
        for kernel in kernels:
            (draft := _queue() / f"{os.getpid()}.partial").write_bytes(pickle.dumps(kernel))
            draft.replace(_queue() / f"{kernel.path.stem}.job")
        with _lock():
            pass
        folders = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
        builder = subprocess.Popen(
            [sys.executable, "-P", "-c", BUILDER],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": folders.rstrip(os.pathsep)},
            process_group=0,  # not a new session, which Linux would give a full share of the CPU however nice it is
        )
        threading.Thread(target=builder.wait, daemon=True).start()


def build_queued() -> None:
    """The builder: one kernel at a time, the oldest first."""
    with suppress(filelock.Timeout), _lock():
        while job := min(_queue().glob("*.job"), key=os.path.getmtime, default=None):
            with suppress(Exception):  # the kernel keeps its own `failure`
                kernel = pickle.loads(job.read_bytes())
                if not kernel.path.exists():
                    kernel.build()
            job.unlink()
