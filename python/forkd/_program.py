"""Finds and runs the `forkd` program."""

import os
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from forkd._errors import SetupError

_NAME = "forkd"
_PROBE_TIMEOUT_SECS = 30
_LINES_IN_ERROR = 10


def find_program() -> Path | None:
    """The program that was installed with this package, or else ours on PATH."""
    if sys.platform != "linux":
        return None
    installed = next(filter(shutil.which, _installed_paths()), None)
    return installed or next(filter(_is_ours, _search_paths()), None)


def run_program(program: Path, args: Sequence[str], env: Mapping[str, str]) -> str:
    """Return what it prints. Its progress goes through `sys.stderr`, which notebooks show."""
    command = " ".join([_NAME, *args])
    try:
        process = subprocess.Popen(
            [program, *args],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise SetupError(f"`{command}` could not be run: {error}") from error
    last_lines: deque[str] = deque(maxlen=_LINES_IN_ERROR)
    with process:
        assert process.stdout is not None
        assert process.stderr is not None
        try:
            for line in process.stderr:
                last_lines.append(line)
                if sys.stderr:
                    print(line, end="", file=sys.stderr, flush=True)
            output: str = process.stdout.read()
        except BaseException:
            process.terminate()  # a notebook's interrupt reaches only this process
            raise
    if process.returncode != 0:
        said = "".join(last_lines).strip()
        raise SetupError(f"`{command}` failed with status {process.returncode}:\n{said}")
    return output


def _installed_paths() -> Iterator[Path]:
    try:
        distribution = metadata.distribution(_NAME)
    except metadata.PackageNotFoundError:
        return
    for file in distribution.files or ():
        if file.name == _NAME:
            yield Path(file.locate()).resolve()
    # `pip install --target` moves the scripts after it has recorded them.
    yield Path(str(distribution.locate_file(f"bin/{_NAME}")))


def _search_paths() -> Iterator[Path]:
    return (Path(directory, _NAME).absolute() for directory in os.get_exec_path() if directory)


def _is_ours(path: Path) -> bool:
    """The Rust forkd's program has the same name, and no `start`."""
    try:
        probe = subprocess.run(
            [path, "start", "--help"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_TIMEOUT_SECS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return probe.returncode == 0 and b"--json" in probe.stdout
