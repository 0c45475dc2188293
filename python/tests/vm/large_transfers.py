"""Moves many MiB each way, in a process of its own so that its memory can be measured.

Prints how much the client and the daemon grew, in MiB.
"""

import hashlib
import json
import os
import re
import sys
from contextlib import nullcontext
from pathlib import Path

import forkd
from async_as_sync import async_api

MIB = 1 << 20
# A length that no buffer's is a multiple of, so that a lost or repeated piece changes the hash.
BLOCK = os.urandom(MIB + 1)
BLOCKS = int(os.environ["FORKD_TEST_LARGE_MIB"])


def status_mib(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def digest_of(chunks):
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def check_file(path):
    with path.open("rb") as file:
        assert digest_of(iter(lambda: file.read(MIB), b"")) == digest_of([BLOCK] * BLOCKS)


def main(sb, directory, daemon_pid):
    sb.files.write("/tmp/block", BLOCK)
    sb.commands.start(["true"]).wait()
    pids = {"client": os.getpid(), "daemon": daemon_pid}
    for pid in pids.values():
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # the peak counts from now
    before = {name: status_mib(pid, "VmRSS") for name, pid in pids.items()}

    repeat = sb.commands.start(["cat", *["/tmp/block"] * BLOCKS])
    assert digest_of(chunk.data for chunk in repeat) == digest_of([BLOCK] * BLOCKS)
    assert (repeat.wait().exit_code, repeat.wait().truncated) == (0, False)

    large = directory / "large"
    with large.open("wb") as file:
        file.writelines([BLOCK] * BLOCKS)
    sb.files.upload(large, "/srv/data/large")
    large.unlink()
    check_file(sb.files.download("/srv/data/large", large))
    large.unlink()
    check_file(sb.files.download("/srv/data", directory) / "large")
    large.unlink()

    print(json.dumps({name: status_mib(pid, "VmHWM") - before[name] for name, pid in pids.items()}))


if __name__ == "__main__":
    flavour, directory, daemon_pid = sys.argv[1:]
    with async_api() if flavour == "async" else nullcontext(forkd) as api, api.Sandbox() as sandbox:
        main(sandbox, Path(directory), int(daemon_pid))
