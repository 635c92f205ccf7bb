"""Keep a run's checkpoint: lock it, check that it is this run's, save by the clock, and stop cleanly."""

import errno
import glob
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import torch

from jvtorch.errors import InputError, Stopped
from jvtorch.fitting.keeper import Checkpoint, Keeper
from jvtorch.fitting.options import Options
from jvtorch.formulas.composite import Model
from jvtorch.inference.sampler import SamplerState
from jvtorch.storage import checkpoint
from jvtorch.values.columns import label


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Hold a file's lock, which a process gives up by dying, and clear what a dead one left."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        held = _acquire(path.with_name(f".{path.name}.lock"))
    except filelock.Timeout:
        raise InputError(f"Another running process is writing {path}.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    with held:
        for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
            leftover.unlink()
        yield


def _acquire(path: Path) -> filelock.AcquireReturnProxy:
    try:
        return filelock.FileLock(path, timeout=0).acquire()
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
    # Some clusters' file systems have no locks. There, a file that names its process stands for one.
    return filelock.SoftFileLock(path.with_suffix(".held"), timeout=0).acquire()


class FileKeeper(Keeper):
    """Looks after the file that the options name as their checkpoint."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.path = Path(options.checkpoint or "").expanduser().resolve()
        self.began = self.saved_at = time.monotonic()

    def locked(self) -> AbstractContextManager[None]:
        """Keep other processes from the checkpoint."""
        return exclusive(self.path)

    def load(self, model: Model, fingerprint: dict[str, str], device: torch.device) -> Checkpoint | None:
        """The saved run, if there is one. A file that holds anything else is an error, and is left alone."""
        if not self.path.exists():
            return None
        saved = checkpoint.read(self.path, device)
        if not isinstance(saved, Checkpoint):
            raise InputError(f"{self.path} is a saved fit, not a checkpoint. Choose another path.")
        if difference := self._difference(saved, model, fingerprint):
            raise InputError(
                f"The checkpoint {self.path} belongs to another run: {difference}. "
                "Choose another path, or delete it to start afresh."
            )
        if isinstance(saved.state, SamplerState):  # the limits on draws count the chains, which may not have been given
            replace(self.options, chains=len(saved.state.point.position))
        return saved

    def _difference(self, saved: Checkpoint, model: Model, fingerprint: dict[str, str]) -> str | None:
        before, now = (model_settings(each) for each in (saved.blueprint.encoding.model, model))
        before |= {"method": saved.method, "seed": saved.seed}
        now |= {"method": self.options.method, "seed": saved.seed if self.options.seed is None else self.options.seed}
        if isinstance(saved.state, SamplerState) and self.options.chains:
            before["chains"], now["chains"] = len(saved.state.point.position), self.options.chains
        return settings_difference(before, now) or data_difference(saved.fingerprint, fingerprint)

    def drive(self, steps: Iterator[None], snapshot: Callable[[], Checkpoint], show: Callable[[], object]) -> None:
        """Run `steps` to their end, saving before, after and by the clock. Raises `Stopped` if told to stop."""
        with deferred_signals() as received:
            saved = self._save(snapshot())
            for _ in steps:
                show()
                now = time.monotonic()
                out_of_time = self.options.max_time is not None and now - self.began >= self.options.max_time
                if received or out_of_time or now - self.saved_at >= self.options.checkpoint_every:
                    saved = self._save(snapshot())
                if received or out_of_time:
                    kept = "It is saved in" if saved else "Its last good checkpoint, if any, is"
                    raise Stopped(f"The run stopped before its end. {kept} {self.path}; the same call resumes it.")
            self._save(snapshot())

    def _save(self, content: Checkpoint) -> bool:
        try:
            checkpoint.write(self.path, content)
        except OSError as error:  # a full disk is no reason to lose the run in memory too
            warnings.warn(f"Cannot save the checkpoint {self.path}: {error.strerror}.", RuntimeWarning, stacklevel=2)
            return False
        finally:
            self.saved_at = time.monotonic()
        return True


def settings_difference(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    """The first setting that differs by more than spaces, in words."""
    for name in before | now:
        if "".join(str(before.get(name)).split()) != "".join(str(now.get(name)).split()):
            return f"its {name} is {before.get(name)!r}, not {now.get(name)!r}"
    return None


def data_difference(saved: dict[str, str], given: dict[str, str]) -> str | None:
    """How two fingerprints differ, in words."""
    changed = [name for name in saved | given if saved.get(name) != given.get(name)]
    if "size" in changed:
        return f"its data have {saved['size']}, not {given['size']}"
    return f"its data differ in {', '.join(changed)}" if changed else None


def model_settings(model: Model) -> dict[str, Any]:
    """A model's arguments as a flat table, under names that can go into a message."""
    settings = model.arguments()
    for group, words in (("priors", "prior for"), ("reference", "reference level of")):
        settings |= {f"{words} {key}": label(value) for key, value in settings.pop(group).items()}
    if not isinstance(settings["effect_covariates"], dict):  # the default may mean the same as a formula
        del settings["effect_covariates"]
    if model.effect_terms:
        settings["list of effect covariates"] = [":".join(each.text for each in term) for term in model.effect_terms]
    until = settings["until"]
    return settings | {"until": until and (until.isoformat() if hasattr(until, "isoformat") else label(until))}


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Hold back Ctrl-C and SIGTERM until the block ends, then let them take their usual course.

    A second signal is not held back.
    """
    received: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if in_main}
    handlers = {number: handler for number, handler in handlers.items() if handler not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def note(number: int, frame: object) -> None:
        received.append(number)
        restore()

    for number in handlers:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
        if received:
            signal.raise_signal(received[0])
