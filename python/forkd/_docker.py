"""Sends what a Dockerfile or a Compose file needs from this machine. The daemon reads the files."""

import codecs
import os
import re
from base64 import b64encode
from collections.abc import Mapping
from pathlib import Path

from forkd import _calls, _ignore, _tar, _transfer
from forkd._calls import StrPath
from forkd._daemon import Daemon
from forkd._errors import UsageError
from forkd._local_files import as_bytes, naming
from forkd._wire import Json

_LAYOUT = re.compile(r"oci-layout://(.+?)(?:@(sha256:\w+)|:([\w.-]+))?")
# One more than the daemon takes, so that it names the limit.
_MAX_FILE_BYTES = (1 << 20) + 1


def upload_dockerfile(daemon: Daemon, dockerfile: StrPath, context: StrPath | None) -> Json:
    """Return the fields of the build's request."""
    file = Path(dockerfile).expanduser()
    text, directory = text_of(file), _context_of(file, context)
    ignore = [directory / ".forkdignore", Path(f"{file}.dockerignore"), directory / ".dockerignore"]
    return {
        "dockerfile": text or "\n",
        "dockerfile_name": file.name,
        "context": upload_context(daemon, directory, ignore),
    }


def upload_compose(daemon: Daemon, compose: StrPath, context: StrPath | None) -> Json:
    """Return the fields of the build's request. Only variables that the file names are sent."""
    file = Path(compose).expanduser()
    env, directory = mentioned(text_of(file), os.environ), _context_of(file, context)
    inside = Path(os.path.relpath(file, directory))
    if ".." in inside.parts:
        raise UsageError(f"the Compose file {str(file)!r} is outside the context")
    return {
        "compose": inside.as_posix(),
        "compose_env": env,
        "context": upload_context(daemon, directory, [directory / ".forkdignore"]),
    }


def mentioned(text: str, env: Mapping[str, str]) -> dict[str, str]:
    """The variables that a Compose file may use."""
    names = {*re.findall(r"\w+", text), "COMPOSE_PROFILES"}
    return {name: value for name, value in env.items() if name in names}


def upload_stand_ins(daemon: Daemon, stand_ins: Mapping[str, str]) -> dict[str, str]:
    """Return the build's `build_contexts`."""
    sent = dict(stand_ins)
    for name, source in stand_ins.items():
        if layout := _LAYOUT.fullmatch(source):
            upload = _transfer.upload_image(daemon, Path(layout[1]).expanduser())
            sent[name] = "#".join(filter(None, [upload, *layout.groups()[1:]]))
    return sent


def encode_secrets(secrets: Mapping[str, str | bytes]) -> dict[str, str]:
    return {name: b64encode(as_bytes(value)).decode() for name, value in secrets.items()}


def text_of(path: Path) -> str:
    with naming(path), path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES)
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")


def _context_of(file: Path, context: StrPath | None) -> Path:
    return file.parent if context is None else Path(context).expanduser()


def upload_context(daemon: Daemon, directory: Path, ignore_files: list[Path]) -> str:
    names = _ignore.names_in_context(daemon, directory, ignore_files)
    return _transfer.send(daemon, _calls.upload(_tar.of_names(directory, names, times=True)))
