"""The guest's script that places a repository's copy, run by this machine's shell."""

import os

import pytest

from forkd import _git
from support import ROOT, run

PROJECT = "mkdir pkg; echo old >pkg/a.py; echo old >pkg/gone.py; echo x >setup.py; echo >README.md"
COMMIT = "git init -q; git add -A; git -c user.name=a -c user.email=a@example.com commit -qm a"
BUILT = "echo so >'pkg/fast [1].so'; mkdir pkg.egg-info; echo >pkg.egg-info/PKG-INFO"


def sh(directory, script, *args):
    env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    return run("sh", "-ec", script, "sh", *args, cwd=directory, env=env).stdout.strip()


@pytest.fixture
def image(tmp_path):
    (tmp_path / "testbed").mkdir()
    return tmp_path / "testbed"


@pytest.fixture
def check_out(tmp_path):
    (tmp_path / "local").mkdir()
    sh(tmp_path / "local", f"{PROJECT}; {COMMIT}; echo new >pkg/a.py; rm pkg/gone.py")
    repo = _git.Repo(tmp_path / "local")
    repo.write_pack(tmp_path / "forkd-repo.pack")
    script = _git.CHECK_OUT.replace("/tmp/", f"{tmp_path}/")
    return lambda cwd, path="": sh(cwd, script, repo.base, repo.hash_kind, path)


def test_the_command_line_has_the_same_script():
    assert (ROOT / "cmd/forkd/internal/gitrepo/check_out.sh").read_text() == _git.CHECK_OUT


@pytest.mark.parametrize("history", [COMMIT, "true"])
def test_the_images_own_copy_is_updated_in_place(image, check_out, history):
    sh(image, f"{PROJECT}; {history}; {BUILT}")
    assert check_out(image) == str(image)
    assert (image / "pkg/a.py").read_text() == "new\n"
    assert (image / "pkg/gone.py").exists() == (history != COMMIT)
    assert (image / "pkg/fast [1].so").exists()
    assert sh(image, "echo >pkg/mine.py; git status --porcelain") == "?? pkg/mine.py"


def test_the_working_directory_may_be_inside_that_copy(image, check_out):
    sh(image, f"{PROJECT}; {COMMIT}")
    assert check_out(image / "pkg") == str(image)


@pytest.mark.parametrize("other", ["true", f"echo other >README.md; echo >main.go; {COMMIT}"])
def test_any_other_working_directory_gets_a_directory(image, check_out, other):
    sh(image, other)
    assert check_out(image) == str(image / "repo")
    assert sh(image / "repo", "git log --oneline | wc -l; cat pkg/a.py").split() == ["1", "new"]
    assert not (image / "pkg").exists()


@pytest.mark.parametrize("path", ["-a b/$(c)", "-"])
def test_a_path_is_taken_as_it_is(image, check_out, path):
    sh(image, PROJECT)
    assert check_out(image, path) == str(image / path)
    assert (image / "pkg/a.py").read_text() == "old\n"
