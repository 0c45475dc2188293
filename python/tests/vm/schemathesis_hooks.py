"""Teaches schemathesis the bodies that are no JSON: random bytes, and tars of random files."""

import io
import tarfile

import schemathesis
from hypothesis import strategies


def tar_of(files):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return archive.getvalue()


names = strategies.text("ab/. é", min_size=1, max_size=8)
tars = strategies.dictionaries(names, strategies.binary(), max_size=3).map(tar_of)
schemathesis.openapi.media_type("application/x-tar", tars | strategies.binary())
schemathesis.openapi.media_type("application/zstd", strategies.binary())


@schemathesis.hook
def before_call(context, case, kwargs):
    """A fork beyond the quota would rightly queue for as long as it asks to."""
    wait = case.body.get("wait_secs") if isinstance(case.body, dict) else None
    if isinstance(wait, (int, float)) and 1 < wait <= 315360000:
        case.body["wait_secs"] = 0.01
