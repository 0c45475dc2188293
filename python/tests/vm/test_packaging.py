import os
import re
import shutil
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from forkd import __version__
from support import ROOT, python_blocks, run

PURE_WHEEL = f"forkd-{__version__}-py3-none-any.whl"
PROGRAMS = {directory.name for directory in (ROOT / "cmd").iterdir()}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository that holds the work tree as it is now, committed or not."""
    copy = tmp_path_factory.mktemp("checkout")
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.stdout.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, copy / name)
    env = {"PATH": os.environ["PATH"]}
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *command, cwd=copy, env=env)
    return copy


class Environment:
    """A new virtual environment, whose scripts see no other forkd on PATH."""

    def __init__(self, directory, wheelhouse):
        venv.create(directory, symlinks=True)
        self.directory, self.wheelhouse = directory, wheelhouse
        self.python = directory / "bin" / "python"
        directories = (each for each in os.get_exec_path() if not Path(each, "forkd").exists())
        self.path = os.pathsep.join(directories)

    def pip(self, *args, check=True, **variables):
        offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.wheelhouse)}
        env = os.environ | offline | {"PIP_NO_CACHE_DIR": "1", "PYTHONPATH": ""} | variables
        return run(
            sys.executable, "-m", "pip", "--python", self.python, *args, env=env, check=check
        )

    def run(self, program, *, check=True, **variables):
        env = {"PATH": self.path, **variables}
        return run(self.python, "-c", program, env=env, cwd=self.directory, check=check)


@pytest.fixture
def environment(tmp_path, wheelhouse):
    return Environment(tmp_path / "venv", wheelhouse)


def check_whole_installation(environment, settings):
    shown = environment.run(python_blocks("README.md")[0], **settings).stdout
    assert len(set(re.findall(r"\d+\.\d+", shown))) == 4, shown
    assert environment.run("import forkd; print(forkd.__version__)").stdout.strip() == __version__
    for name in PROGRAMS:
        with (environment.directory / "bin" / name).open("rb") as program:
            assert program.read(4) == b"\x7fELF"
    assert run(environment.directory / "bin/forkd", "version").stdout == f"forkd {__version__}\n"


def test_a_wheel_built_from_the_sdist_runs_the_readme(
    checkout, environment, unused_data_directory, tmp_path
):
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path, cwd=checkout)
    environment.pip("wheel", "--no-deps", "-w", tmp_path, *tmp_path.glob("*.tar.gz"))
    [wheel] = tmp_path.glob("*.whl")
    assert re.search(r"-py3-none-manylinux.*musllinux_1_1_x86_64\.whl$", wheel.name)
    environment.pip("install", wheel)
    check_whole_installation(environment, unused_data_directory)


@pytest.mark.slow
def test_a_git_url_runs_the_readme(checkout, environment, prepared_data_directory):
    environment.pip("install", f"git+{checkout.as_uri()}")
    check_whole_installation(environment, prepared_data_directory)


@pytest.mark.slow
def test_an_editable_install_runs_the_readme(checkout, environment, prepared_data_directory):
    environment.pip("install", "-e", checkout)
    assert str(checkout) in environment.run("import forkd; print(forkd.__file__)").stdout
    check_whole_installation(environment, prepared_data_directory)


@pytest.mark.slow
@pytest.mark.parametrize("installer", [["pipx"], ["uv", "tool"]], ids=["pipx", "uv"])
def test_the_command_line_is_installed_upgraded_and_removed_as_a_tool(
    installer, checkout, environment, prepared_data_directory, tmp_path
):
    program, wheels = tmp_path / "bin/forkd", str(environment.wheelhouse)
    settings = {
        "PIPX_HOME": str(tmp_path / "tools"),
        "PIPX_BIN_DIR": str(program.parent),
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": wheels,
        "UV_TOOL_DIR": str(tmp_path / "tools"),
        "UV_TOOL_BIN_DIR": str(program.parent),
        "UV_PYTHON": sys.executable,
        "UV_OFFLINE": "1",
        "UV_NO_CACHE": "1",
        "UV_FIND_LINKS": wheels,
    }

    def manage(*args):
        run(sys.executable, "-m", *installer, *args, cwd=checkout, env=os.environ | settings)

    def forkd(*args):
        env = {"PATH": environment.path, **prepared_data_directory}
        return run(program, *args, env=env).stdout.strip()

    manage("install", ".")
    sandbox = forkd("fork")
    forkd("eval", sandbox, "kept = 7")
    manage("install", "--force" if installer == ["pipx"] else "--reinstall", ".")
    forkd("stop")
    assert forkd("eval", forkd("fork", sandbox), "kept") == "7"
    forkd("stop", "--kill")
    manage("uninstall", "forkd")
    assert not program.is_symlink()


def build_wheel(checkout, target, prelude="", **variables):
    """Build with nothing on PATH but what is in `target`."""
    program = f"{prelude}\nimport hatchling.build as b; print(b.build_wheel({str(target)!r}))"
    env = {"PATH": str(target), **variables}
    return run(sys.executable, "-c", program, cwd=checkout, env=env, check=False)


@pytest.mark.parametrize(
    ("go", "cause"),
    [
        (None, "no `go` on PATH"),
        ("echo go version go1.19.8 linux/amd64", "is older (go version go1.19.8"),
        ("echo toolchain not available >&2; exit 1", "toolchain not available"),
    ],
)
def test_without_a_usable_go_the_build_says_what_to_do(checkout, tmp_path, go, cause):
    if go:
        (tmp_path / "go").write_text(f"#!/bin/sh\n{go}\n")
        (tmp_path / "go").chmod(0o755)
    built = build_wheel(checkout, tmp_path)
    assert built.returncode != 0
    for advice in (cause, "install Go", "FORKD_CLIENT_ONLY=1 pip install ."):
        assert advice in built.stderr
    assert "Traceback" not in built.stderr


@pytest.mark.parametrize(
    ("system", "machine"), [("Darwin", "x86_64"), ("Windows", "AMD64"), ("Linux", "aarch64")]
)
def test_other_platforms_get_the_pure_wheel(checkout, tmp_path, system, machine):
    pretend = f"import platform as p; p.system, p.machine = lambda: {system!r}, lambda: {machine!r}"
    assert build_wheel(checkout, tmp_path, pretend).stdout.strip() == PURE_WHEEL


def test_the_client_alone_says_how_to_reach_a_linux_host(checkout, environment, tmp_path):
    assert build_wheel(checkout, tmp_path, FORKD_CLIENT_ONLY="1").stdout.strip() == PURE_WHEEL
    with zipfile.ZipFile(tmp_path / PURE_WHEEL) as wheel:
        data = {"forkd/py.typed", "forkd/git_host.sh", "forkd/git_guest.sh"}
        assert data <= set(wheel.namelist())
        assert not any("/scripts/" in name for name in wheel.namelist())
    environment.pip("install", tmp_path / PURE_WHEEL)
    failed = environment.run(python_blocks("README.md")[0], check=False)
    assert re.search(
        r"(?s)DaemonConnectionError.*Linux.*ssh.*FORKD_URL.*FORKD_TOKEN", failed.stderr
    )
