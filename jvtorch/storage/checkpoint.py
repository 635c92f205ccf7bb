"""Write and read the archive that holds a saved fit or a checkpoint."""

import datetime
import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jvtorch.errors import InputError
from jvtorch.fitting.keeper import Checkpoint
from jvtorch.fitting.result import Result
from jvtorch.storage import format_1
from jvtorch.storage.files import replacing
from jvtorch.storage.schema import FORMAT_VERSION, Stored, from_stored, to_stored
from jvtorch.version import __version__

MANIFEST = "jvtorch.json"
MAX_UNPACKED_BYTES = 8 * 2**30


def write(path: str | os.PathLike[str], content: Result | Checkpoint) -> None:
    """Replace the file at `path`, atomically."""
    arrays: list[np.ndarray] = []
    manifest = {"format": FORMAT_VERSION, "written_by": __version__, "content": _encode(content, arrays)}
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(MANIFEST, json.dumps(manifest, indent=1), zipfile.ZIP_DEFLATED)
        for index, array in enumerate(arrays):
            with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read(path: str | os.PathLike[str], device: torch.device | None = None) -> Result | Checkpoint:
    """Read a file back. Tensors come to the CPU, and those of a run's state to `device`."""
    try:
        stream = Path(path).expanduser().open("rb")
    except OSError as error:
        raise InputError(f"Cannot open {path}: {error.strerror}.") from None
    try:
        with stream, zipfile.ZipFile(stream) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError("it unpacks to an implausible size")
            manifest = json.loads(archive.read(MANIFEST))
            if manifest["format"] > FORMAT_VERSION:
                raise InputError(
                    f"{path} was saved by jvtorch {manifest['written_by']}, in a newer format. Upgrade jvtorch."
                )
            content = from_stored(
                _decode(manifest["content"], archive, manifest["format"], torch.device("cpu"), device)
            )
            if not isinstance(content, Result | Checkpoint):
                raise ValueError("it holds neither a fit nor a checkpoint")
            return content
    except InputError:
        raise
    except Exception as error:  # a damaged archive can fail in zipfile, zlib, json or numpy, each in its own way
        raise InputError(f"{path} is damaged, or is not a jvtorch file: {error}") from error


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether a file is a readable checkpoint."""
    try:
        return isinstance(read(path), Checkpoint)
    except InputError:
        return False


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """JSON for a value. Anything but a scalar or a list becomes an object with one key, which names its kind."""
    if isinstance(value, Tensor | np.ndarray):
        arrays.append(value.detach().cpu().numpy() if isinstance(value, Tensor) else value)
        return {"tensor" if isinstance(value, Tensor) else "array": len(arrays) - 1}
    if isinstance(value := to_stored(value), Stored):
        return {value.name: {name: _encode(part, arrays) for name, part in value.fields.items()}}
    if isinstance(value, dict):
        return {"dict": [[_encode(key, arrays), _encode(item, arrays)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, datetime.date):
        return value.isoformat()
    return value.item() if isinstance(value, np.generic) else value


def _decode(
    value: Any, archive: zipfile.ZipFile, version: int, device: torch.device, state_device: torch.device | None
) -> Any:
    """Undo `_encode`, as far as `Stored` records of the current format."""
    if isinstance(value, list):
        return [_decode(item, archive, version, device, state_device) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, body),) = value.items()
    if kind in ("tensor", "array"):
        array = np.load(io.BytesIO(archive.read(f"{body}.npy")), allow_pickle=False)
        # A copy is aligned as the original was, which decides how BLAS rounds.
        return torch.from_numpy(array).to(device, copy=True) if kind == "tensor" else array
    if kind in ("dict", "tuple"):
        return {"dict": dict, "tuple": tuple}[kind](_decode(body, archive, version, device, state_device))
    fields = {
        name: _decode(part, archive, version, (name == "state" and state_device) or device, state_device)
        for name, part in body.items()
    }
    return format_1.upgrade(kind, fields) if version == 1 else Stored(kind, fields)
