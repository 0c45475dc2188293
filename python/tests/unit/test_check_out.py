"""The scripts that copy a repository and bring it back, both run on this machine."""

import os

import pytest

from forkd import Sandbox, UsageError, _git
from forkd._daemon import Daemon
from forkd._wire import Call
from support import run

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
def local(tmp_path):
    (tmp_path / "local").mkdir()
    sh(tmp_path / "local", f"{PROJECT}; {COMMIT}; echo new >pkg/a.py; rm pkg/gone.py")
    return tmp_path / "local"


def in_guest(repo, pack, cwd, *args):
    return sh(cwd, _git.script("git_guest.sh"), pack, repo.base, *args)


@pytest.fixture
def check_out(local, tmp_path):
    repo, pack = _git.Repo(local), tmp_path / "repo.pack"
    with pack.open("wb") as file:
        repo.write_pack(file)
    return lambda cwd, path="": in_guest(repo, pack, cwd, "check_out", path)


@pytest.mark.parametrize(
    ("hash_kind", "start"), [("sha1", "main/pkg"), ("sha256", "main"), ("sha1", "linked/pkg")]
)
def test_changes_come_back_as_a_branch_and_nothing_else_is_written(
    daemon, image, tmp_path, hash_kind, start
):
    init = f"mkdir main; cd main; git init -q --object-format={hash_kind}"
    sh(tmp_path, f"{init}; {PROJECT}; {COMMIT}; git worktree add -q ../linked")
    local, pack = tmp_path / start, tmp_path / "repo.pack"
    state = 'git status -s; git rev-parse HEAD; ls "$(git rev-parse --git-dir)"'
    before = sh(local, f"echo draft >draft; {state}")

    repo = _git.Repo(local)
    with pack.open("wb") as file:
        repo.write_pack(file)
    copy = in_guest(repo, pack, image, "check_out", "")
    sh(copy, "echo fixed >pkg/a.py")
    head = in_guest(repo, pack, copy, "pack_changes", "Attempt 0")
    daemon.script.append((200, pack.read_bytes()))
    repo.add_branch("tried", head, Daemon(None, None), Call("GET", "/pack"))

    assert sh(local, "git show tried:pkg/a.py tried:./draft").split() == ["fixed", "draft"]
    assert sh(local, state) == before


def test_a_clean_working_tree_gets_no_commit(local):
    assert sh(local, "git reset -q --hard; git rev-parse HEAD") == _git.Repo(local).base


def test_a_repository_that_cannot_be_copied_is_named(daemon, image, local):
    sb = Sandbox.connect("sb-1")
    with pytest.raises(UsageError, match="not a git repository"):
        sb.explore_repo(image, ["true"])
    with pytest.raises(UsageError, match="work tree"):
        sb.explore_repo(local / ".git", ["true"])
    sh(image, "git init -q")
    with pytest.raises(UsageError, match="no commit yet"):
        sb.explore_repo(image, ["true"])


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
