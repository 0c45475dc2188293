"""Builds the Go programs into the wheel, on the one platform where they run."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The programs are static, so they need no C library at all.
WHEEL_TAG = "py3-none-manylinux2014_x86_64.manylinux_2_17_x86_64.musllinux_1_1_x86_64"
GO_SETTINGS = {"CGO_ENABLED": "0", "GOOS": "linux", "GOARCH": "amd64", "GOWORK": "off"}
GO_FLAGS = ["-trimpath", "-buildvcs=false", "-ldflags=-s -w"]

WAYS_OUT = """\
forkd is built with Go {needed} or later, and {problem}.
  To run sandboxes on this machine, install Go (https://go.dev/doc/install) and try again.
  To call a daemon on another machine, install the client alone:
    FORKD_CLIENT_ONLY=1 pip install ."""


class GoProgramsHook(BuildHookInterface):  # type: ignore[type-arg]
    _output: tempfile.TemporaryDirectory[str] | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if is_client_only():
            return
        go = find_go(Path(self.root))
        self._output = tempfile.TemporaryDirectory(prefix="forkd-programs-")
        command = [go, "build", *GO_FLAGS, "-o", self._output.name + os.sep, "./cmd/..."]
        if subprocess.call(command, cwd=self.root, env=os.environ | GO_SETTINGS) != 0:
            sys.exit("forkd's programs did not build; Go's messages are above.")
        for program in sorted(Path(self._output.name).iterdir()):
            build_data["shared_scripts"][str(program)] = program.name
        build_data.update(tag=WHEEL_TAG, pure_python=False)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._output is not None:
            self._output.cleanup()


def is_client_only() -> bool:
    asked = os.environ.get("FORKD_CLIENT_ONLY", "").strip().lower() not in ("", "0", "false", "no")
    return asked or (platform.system(), platform.machine()) != ("Linux", "x86_64")


def find_go(root: Path) -> str:
    needed = re.findall(r"^go (\S+)", (root / "go.mod").read_text("utf-8"), re.MULTILINE)[0]

    def give_up(problem: str) -> NoReturn:
        sys.exit(WAYS_OUT.format(needed=needed, problem=problem))

    go = shutil.which("go") or give_up("there is no `go` on PATH")
    # Inside the module, a Go that may fetch a newer toolchain answers for that one.
    answer = subprocess.run([go, "version"], cwd=root, capture_output=True, text=True, check=False)
    if answer.returncode != 0:
        give_up(f"`{go} version` failed: {answer.stderr.strip()}")
    if release_of(answer.stdout) < release_of(needed):
        give_up(f"{go} is older ({answer.stdout.strip()})")
    return go


def release_of(text: str) -> tuple[int, ...]:
    found = re.search(r"(\d+)\.(\d+)(?:\.(\d+))?", text)
    return tuple(map(int, found.groups("0"))) if found else ()
