"""What commands and code give."""

from base64 import b64decode
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class CommandResult:
    """A command's output and end.

    `exit_code` is -N after signal N, 124 after a timeout, 126 if the program cannot be run, and
    127 if it is not found.
    """

    stdout: str
    stderr: str
    exit_code: int
    timed_out: bool = False
    oom_killed: bool = False
    truncated: bool = False
    duration_ms: float = 0.0

    def __post_init__(self) -> None:
        # Not a field, so that asdict() still gives what JSON can hold.
        self._exact: dict[str, bytes] = {}

    @property
    def stdout_bytes(self) -> bytes:
        """The exact output. `stdout` has U+FFFD in the place of what is not UTF-8."""
        return self._exact.get("stdout") or self.stdout.encode()

    @property
    def stderr_bytes(self) -> bytes:
        return self._exact.get("stderr") or self.stderr.encode()


class Output(dict[str, Any]):
    """Something that code displayed, from MIME types to data. A form that it lacks is None."""

    @property
    def text(self) -> str | None:
        return self.get("text/plain")

    @property
    def html(self) -> str | None:
        return self.get("text/html")

    @property
    def markdown(self) -> str | None:
        return self.get("text/markdown")

    @property
    def latex(self) -> str | None:
        return self.get("text/latex")

    @property
    def svg(self) -> str | None:
        return self.get("image/svg+xml")

    @property
    def json(self) -> Any:
        return self.get("application/json")

    @property
    def png(self) -> bytes | None:
        return self._binary("image/png")

    @property
    def jpeg(self) -> bytes | None:
        return self._binary("image/jpeg")

    @property
    def pdf(self) -> bytes | None:
        return self._binary("application/pdf")

    def _binary(self, mime_type: str) -> bytes | None:
        try:
            return b64decode(self[mime_type])
        except (KeyError, TypeError, ValueError):  # the guest may send anything
            return None

    def __repr__(self) -> str:
        return f"<Output {list(self)}: {self.text!r:.80}>"


@dataclass(frozen=True)
class Chunk:
    """A piece of output. `text` holds back a character until all its bytes have come."""

    stream: Literal["stdout", "stderr", "display"]
    data: bytes
    text: str
    output: Output | None = None


@dataclass(frozen=True, kw_only=True)
class EvalResult:
    """What a piece of Python gave. `result` is the repr of a final expression."""

    result: str | None = None
    error: str | None = None
    traceback: str | None = None
    stdout: str = ""
    stderr: str = ""
    outputs: list[Output] = field(default_factory=list, hash=False)
    exit_code: int
    timed_out: bool = False
    oom_killed: bool = False
    truncated: bool = False
    duration_ms: float = 0.0
