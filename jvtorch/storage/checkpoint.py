"""The one stored format, for saved fits and for checkpoints. `docs/format.md` describes it."""

import dataclasses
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

from jvtorch.data.average_visit import AverageVisit
from jvtorch.data.cohort import Encoding
from jvtorch.data.effect_covariates import EffectCovariates
from jvtorch.data.responses import OutcomeCoding
from jvtorch.effects.traits import Shifts
from jvtorch.errors import InputError
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.fitting.keeper import Checkpoint
from jvtorch.fitting.result import DataUsed, Result, RunRecord
from jvtorch.fitting.wald import Maximum
from jvtorch.formulas.design import Design
from jvtorch.formulas.specification import Specification
from jvtorch.inference.hmc import Point
from jvtorch.inference.maximum import MaximumState
from jvtorch.inference.sampler import SamplerState
from jvtorch.inference.svi import VariationalState
from jvtorch.inference.target import Gaussian
from jvtorch.inference.transport import Bend, Transport
from jvtorch.integrals.cohort_likelihood import Quadrature
from jvtorch.joint.parametrisation import Parametrisation, Recentring
from jvtorch.joint.spread import Spread
from jvtorch.markers.residuals import Residuals
from jvtorch.outcomes.table import FAMILIES, Family
from jvtorch.storage import format_1
from jvtorch.storage.files import replacing
from jvtorch.storage.format_1_formulas import upgrade_formulas
from jvtorch.version import __version__

FORMAT_VERSION = 2
MANIFEST = "jvtorch.json"
MAX_UNPACKED_BYTES = 8 * 2**30
# Loading builds these and nothing else. Their names and fields are the format: changing one takes a new version.
RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        *(Result, DataUsed, RunRecord, Blueprint, Parametrisation, Recentring, Encoding, Specification, Design),
        *(Maximum, Quadrature, OutcomeCoding, Residuals, Family, *FAMILIES.values()),
        *(AverageVisit, EffectCovariates, Shifts, Spread),
        *(Checkpoint, SamplerState, VariationalState, MaximumState, Transport, Bend, Gaussian, Point),
    )
}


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
            content = _decode(manifest["content"], archive, torch.device("cpu"), device, manifest["format"])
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
    if type(value).__name__ in RECORDS:
        names = getattr(value, "_fields", None) or [each.name for each in dataclasses.fields(value)]
        parts = {name: getattr(value, name) for name in names}
        if isinstance(value, Design):
            del parts["terms"]  # rebuilt from the model's formulas, which are checked anew
        if isinstance(value, SamplerState):
            parts["records"] = torch.stack(value.records) if value.records else []
        return {type(value).__name__: {name: _encode(part, arrays) for name, part in parts.items()}}
    if isinstance(value, dict):
        return {"dict": [[_encode(key, arrays), _encode(item, arrays)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, datetime.date):
        return value.isoformat()
    return value.item() if isinstance(value, np.generic) else value


def _decode(
    value: Any, archive: zipfile.ZipFile, device: torch.device, state_device: torch.device | None, version: int
) -> Any:
    if isinstance(value, list):
        return [_decode(item, archive, device, state_device, version) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, body),) = value.items()
    if kind in ("tensor", "array"):
        array = np.load(io.BytesIO(archive.read(f"{body}.npy")), allow_pickle=False)
        # A copy is aligned as the original was, which decides how BLAS rounds.
        return torch.from_numpy(array).to(device, copy=True) if kind == "tensor" else array
    if kind in ("dict", "tuple"):
        return {"dict": dict, "tuple": tuple}[kind](_decode(body, archive, device, state_device, version))
    if kind in ("SamplerState", "VariationalState", "MaximumState"):
        device = state_device or device
    if version == 1 and kind == "Encoding":
        upgrade_formulas(body)
    parts = {name: _decode(part, archive, device, state_device, version) for name, part in body.items()}
    if version == 1:
        format_1.upgrade(kind, parts)
    if kind == "Design":
        parts["terms"] = []
    if kind == "SamplerState":
        parts["records"] = list(parts["records"])
    record = RECORDS[kind](**parts)
    return record.with_terms() if isinstance(record, Encoding) else record
