import os

import pytest


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    """Keep every test away from the developer's own daemon, data folder and proxies."""
    for name in list(os.environ):
        is_setting = name.startswith("FORKD_") and not name.startswith("FORKD_TEST_")
        if is_setting or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("FORKD_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("FORKD_LISTEN", "127.0.0.1:0")
    monkeypatch.setattr("forkd.Sandbox.DEFAULT_TAG", "python")
