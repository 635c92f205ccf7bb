"""The command's two output streams, which must never cost a run its results."""

import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO


class _Stream:
    """Escapes what a stream cannot encode, and falls silent once it cannot be written to."""

    def __init__(self, stream: TextIO | None) -> None:
        self.stream = io.StringIO() if stream is None or stream.closed else stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        encoding = self.stream.encoding or "utf-8"
        try:
            self.stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self.stream.flush()
        except OSError:
            with suppress(OSError):
                self.stream.close()  # or Python would try again as it exits, and change the exit status
            self.stream = io.StringIO()
        return len(text)

    def flush(self) -> None:
        """Each write has been flushed."""


def say(kind: str, message: object) -> None:
    """Print an error or a warning on one line."""
    print(f"jvtorch: {kind}:", *filter(None, map(str.strip, str(message).splitlines())), file=sys.stderr)


@contextmanager
def console() -> Iterator[None]:
    """Within this, no print or progress bar can fail, and a warning is one line without its source."""
    with redirect_stdout(_Stream(sys.stdout)), redirect_stderr(_Stream(sys.stderr)), warnings.catch_warnings():
        warnings.showwarning = lambda message, *rest, **more: say("warning", message)
        yield
