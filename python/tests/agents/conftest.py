"""These tests run under Python 3.12, which the harnesses need and which the guests do not have."""

import os
import shutil
import sys
import tarfile

import pytest

from forkd import Controller
from support import ROOT, run
from vm.conftest import (  # noqa: F401
    assets,
    first_use,
    prepared,
    prepared_data_directory,
    tenants_daemon,
)


def pytest_configure(config):
    for name in ("benchmark", "vcr"):  # LangChain's other suites have them
        config.addinivalue_line("markers", name)


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """A directory that has the package with its entry points."""
    target = tmp_path_factory.mktemp("installed")
    flags = ["--no-deps", "--no-build-isolation", "--no-index", "--target", target]
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        *flags,
        ROOT,
        env=os.environ | {"FORKD_CLIENT_ONLY": "1"},
    )
    return target


@pytest.fixture
def harness_env(installed, tmp_path):
    """Call it for the variables of a harness's command line."""
    return lambda: (
        os.environ
        | {
            "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}",
            "PYTHONPATH": f"{installed}:{ROOT / 'python/examples/harnesses'}",
            "HOME": str(tmp_path),
            "HARBOR_TELEMETRY": "0",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }
    )


@pytest.fixture(scope="session")
def busybox(assets):  # noqa: F811
    return assets / "busybox"


@pytest.fixture(scope="session")
def small_image(busybox, tmp_path_factory):
    """A tar of a root file system."""
    root = tmp_path_factory.mktemp("root")
    for name in ("bin", "etc", "tmp", "root"):
        (root / name).mkdir()
    shutil.copy(busybox, root / "bin")
    for applet in set(run(busybox, "--list").stdout.split()) - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/tmp:/bin/sh\n")
    with tarfile.open(root.with_suffix(".tar"), "w") as tar:
        tar.add(root, ".")
    return root.with_suffix(".tar")


@pytest.fixture(scope="module")
def module_daemon(first_use, prepared):  # noqa: F811
    """Point a module's own fixtures at the shared daemon."""
    settings, _ = first_use
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        yield settings


@pytest.fixture
def controller(module_daemon, monkeypatch):
    """Point a test at the shared daemon. Snapshots stay, since some are slow to build."""
    for name, value in module_daemon.items():
        monkeypatch.setenv(name, value)
    return Controller()
