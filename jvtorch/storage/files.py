"""Write files so that a crash or a full disk never leaves half of one."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from jvtorch.errors import InputError


def require_file(path: Path) -> None:
    """Refuse to put a file in the place of a folder, a pipe or a device."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not an ordinary file, so it cannot be replaced. Choose another path.")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    require_file(Path(path).expanduser())
    target = Path(path).expanduser().resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    _sync(target.parent)


@contextmanager
def replacing_together(folder: Path, names: Sequence[str], swapping: AbstractContextManager[object]) -> Iterator[Path]:
    """A folder to write in, whose files then take the place of `names` in `folder`, all or none.

    The caller holds a lock on `folder`. The swap runs inside `swapping`. Every old file leaves before a new one
    comes, so that not even a power cut puts old beside new.
    """
    work = folder / ".results.partial"
    new, old = work / "new", work / "old"
    shutil.rmtree(work, ignore_errors=True)
    try:
        new.mkdir(parents=True)
        old.mkdir()
        yield new
        leaving, coming = ([name for name in names if (each / name).exists()] for each in (folder, new))
        for name in set(leaving) & set(coming):
            shutil.copymode(folder / name, new / name)
        moves = [(folder / name, old / name) for name in leaving] + [(new / name, folder / name) for name in coming]
        with swapping, ExitStack() as undo:
            for source, target in moves:
                source.replace(target)
                undo.callback(target.replace, source)
            undo.pop_all()
            _sync(folder)
            shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(new, ignore_errors=True)
        for empty in (old, work):
            with suppress(OSError):  # old files that could not be moved back are kept
                empty.rmdir()


def _sync(folder: Path) -> None:
    with suppress(OSError):  # Windows cannot open a folder, and needs no such step
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Replace a file with UTF-8 text."""
    with replacing(path) as file:
        file.write(text.encode())
