"""Turns the messages of a process's stream into chunks and a result. No I/O."""

import codecs
import json
from collections import deque
from typing import Literal

from forkd._attempts import Transcript
from forkd._errors import GapError
from forkd._process_calls import command_result, eval_result
from forkd._results import Chunk, CommandResult, EvalResult, Output
from forkd._wire import Json

# Of each stream, as in the daemon's buffered calls.
MAX_KEPT_BYTES = 16 << 20

_STDOUT, _STDERR, _RESULT, _ERROR, _TRACEBACK, _DISPLAY = range(6)
_NAMES: dict[int, Literal["stdout", "stderr"]] = {_STDOUT: "stdout", _STDERR: "stderr"}
_HEADER_BYTES = 9
# What an object costs beside its data, so that many tiny ones are bounded too.
_OVERHEAD_BYTES = 256


class Kept:
    """The start of a stream."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.is_cut = False

    def add(self, data: bytes) -> None:
        free = MAX_KEPT_BYTES - len(self.data)
        self.data += data[:free]
        self.is_cut |= len(data) > free

    def text(self) -> str:
        return self.data.decode(errors="replace")


class Reader:
    """`offset` is where to resume. `backlog` is what has come and has not been taken."""

    def __init__(self, is_code: bool) -> None:
        self.offset = 0
        self.ending: Json | None = None
        self.backlog: deque[Chunk | GapError] = deque()
        self.backlog_bytes = 0
        self.transcript: Transcript | None = None
        self._is_code = is_code
        self._has_gaps = False
        self._is_after_gap = False
        self._decoders = {n: codecs.getincrementaldecoder("utf-8")("replace") for n in _NAMES}
        self._display = Kept()
        self._kept = [Kept() for _ in range(_DISPLAY)]
        self._outputs: list[Output] = []
        self._outputs_bytes = 0

    def receive(self, message: Json | bytes) -> None:
        if isinstance(message, bytes):
            start = int.from_bytes(message[1:_HEADER_BYTES], "big")
            self._skip_to(start)
            if data := message[_HEADER_BYTES + self.offset - start :]:
                self._add(message[0], data)
                self.offset += len(data)
        elif message["type"] == "gap":
            self._skip_to(message["to"])
        elif message["type"] == "exit":
            self._flush()
            if message.get("error") and not self._is_code:
                self._add(_STDERR, f"forkd: {message['error']}\n".encode())
            if self.transcript:
                self.transcript.add(self._kept[_TRACEBACK].text())
            self.ending = message

    def take(self) -> Chunk | GapError:
        item = self.backlog.popleft()
        self.backlog_bytes -= _size_of(item)
        return item

    def keep(self, chunk: Chunk) -> None:
        """Make it part of the result."""
        if chunk.output is None:
            self._kept[_STDOUT if chunk.stream == "stdout" else _STDERR].add(chunk.data)
            return
        self._outputs_bytes += _size_of(chunk)
        if self._outputs_bytes <= MAX_KEPT_BYTES:
            self._outputs.append(chunk.output)

    def command_result(self) -> CommandResult:
        stdout, stderr = (bytes(self._kept[stream].data) for stream in _NAMES)
        return command_result(self._ending(), stdout, stderr)

    def eval_result(self) -> EvalResult:
        ending = self._ending()
        stdout, stderr, result, raised, traceback = (kept.text() for kept in self._kept)
        if ending.get("timed_out"):
            raised = "TimeoutError: the code was interrupted at its time limit"
        error = ending.get("error") or raised or self._loss(ending)
        if error and not ending.get("exit_code"):
            ending["exit_code"] = 1
        return eval_result(
            ending
            | {"stdout": stdout, "stderr": stderr, "outputs": self._outputs}
            | {"error": error, "traceback": traceback or None}
            | {"result": result if ending.get("has_result") and not error else None}
        )

    def _loss(self, ending: Json) -> str | None:
        """A part of a value would pass for another value, and a lost exception for success."""
        value = self._kept[_RESULT]
        if ending.get("has_result") and (value.is_cut or (self._has_gaps and not value.data)):
            return (
                "OutputError: the code ran, and the repr of its value is over 16 MiB "
                "or was dropped before it was read: write it to a file"
            )
        if ending.get("exit_code"):
            return "OutputError: the code failed, and its exception was dropped before it was read"
        return None

    def _ending(self) -> Json:
        assert self.ending is not None
        is_cut = any(kept.is_cut for kept in self._kept) or self._outputs_bytes > MAX_KEPT_BYTES
        return self.ending | {"truncated": is_cut or self._has_gaps}

    def _add(self, stream: int, data: bytes) -> None:
        if self._is_after_gap and stream == _RESULT:
            self._kept[_RESULT].is_cut = True
        self._is_after_gap = False
        if stream in _NAMES:
            self._queue(Chunk(_NAMES[stream], data, self._decoders[stream].decode(data)))
        elif stream == _DISPLAY:
            *lines, rest = data.split(b"\n")
            for line in lines:
                self._display.add(line)
                self._end_display()
            self._display.add(rest)
        elif stream < _DISPLAY:
            self._kept[stream].add(data)

    def _end_display(self) -> None:
        line, self._display = bytes(self._display.data), Kept()
        try:
            forms = json.loads(line)
        except (ValueError, RecursionError):
            forms = None
        if not isinstance(forms, dict):
            self._lose("a displayed output is lost: it is damaged, or larger than 16 MiB")
            return
        output = Output(forms)
        text = output.text if isinstance(output.text, str) else ""
        self._queue(Chunk("display", line, text, output))

    def _skip_to(self, offset: int) -> None:
        if offset > self.offset:
            self._flush()
            self._lose(f"{offset - self.offset} bytes of output were dropped before they were read")
            self.offset, self._is_after_gap = offset, True
            self._kept[_RESULT].is_cut |= bool(self._kept[_RESULT].data)

    def _flush(self) -> None:
        for stream, decoder in self._decoders.items():
            if text := decoder.decode(b"", final=True):
                self._queue(Chunk(_NAMES[stream], b"", text))
        if self._display.data:
            self._end_display()

    def _lose(self, what: str) -> None:
        self._has_gaps = True
        if not (self.backlog and isinstance(self.backlog[-1], GapError)):
            self._queue(GapError(what))

    def _queue(self, item: Chunk | GapError) -> None:
        if self.transcript and isinstance(item, Chunk) and item.output is None:
            self.transcript.add(item.text)
        self.backlog.append(item)
        self.backlog_bytes += _size_of(item)


def _size_of(item: Chunk | GapError) -> int:
    return _OVERHEAD_BYTES + (len(item.data) if isinstance(item, Chunk) else 0)
