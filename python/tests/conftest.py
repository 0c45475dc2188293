import os
import signal

import pytest

import forkd
from async_as_sync import async_api


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    """Keep every test away from the developer's own daemon, data directory and proxies."""
    for name in list(os.environ):
        is_setting = name.startswith(("FORKD_", "E2B_")) and not name.startswith("FORKD_TEST_")
        if is_setting or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("FORKD_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("FORKD_LISTEN", "127.0.0.1:0")
    monkeypatch.setattr("forkd.Sandbox.DEFAULT_TAG", "python")
    monkeypatch.setattr("forkd.AsyncSandbox.DEFAULT_TAG", "python")


@pytest.fixture
def api(request):
    """`Sandbox`, `Snapshot` and `Volume`; or their async twins, made to look the same."""
    if getattr(request, "param", "sync") == "sync":
        yield forkd
        return
    with async_api() as twins:
        yield twins


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_works():
    """A shell ignores it for the programs that it starts in the background."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
