"""The version, whose one source is the Go constant."""

import re
from importlib import metadata
from pathlib import Path


def _read_version() -> str:
    checkout = Path(__file__).resolve().parent.parent.parent
    source = checkout / "core" / "base" / "version" / "version.go"
    if source.is_file() and (found := re.search(r'Version = "(.+)"', source.read_text("utf-8"))):
        return found[1]
    try:
        return metadata.version("forkd")
    except metadata.PackageNotFoundError:  # a copy of the directory, as in a frozen program
        return "0+unknown"


__version__ = _read_version()
