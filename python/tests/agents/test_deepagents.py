from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from forkd import Sandbox
from forkd.integrations.deepagents import ForkdSandbox
from support import eventually

# These expect what Deep Agents changed in 0.7: its own glob() now gives absolute paths of files,
# on which its deny rules depend, and its write() replaces a file.
OUTDATED = {
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_directories",
    "test_glob_with_question_mark",
    "test_write_existing_file_fails",
}


@pytest.mark.slow
class TestLangChainsSuite(SandboxIntegrationTests):
    @pytest.fixture(autouse=True)
    def outdated(self, request):
        if request.node.name in OUTDATED and not version("deepagents").startswith("0.6."):
            request.applymarker(pytest.mark.xfail(raises=AssertionError, strict=True))

    @pytest.fixture(scope="class")
    def sandbox(self, module_daemon):
        with Sandbox(timeout=120) as sandbox:
            yield ForkdSandbox(sandbox)


def test_a_dockerfile_with_its_size_and_user(controller, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM snapshot://python\nUSER user\n")
    with ForkdSandbox.create(dockerfile=tmp_path / "Dockerfile", memory_mib=384) as backend:
        assert backend.execute("id -un; echo b >&2; echo c").output == "user\nb\nc\n"
        assert backend.execute("sleep 99", timeout=1).exit_code == 124
        assert backend.sandbox.info().memory_mib == 384
        written = backend.upload_files([("/etc/a", b""), ("/tmp/a", b"1\n"), ("/tmp", b"")])
        assert [each.error for each in written] == ["permission_denied", None, "is_directory"]
        assert [each["path"] for each in backend.glob("a", "/tmp").matches] == ["/tmp/a"]
        assert backend.edit("/tmp/a", "1", "2").error is None
        assert [each.content for each in backend.download_files(["/tmp/a", "/b"])] == [b"2\n", None]
    assert controller.list_sandboxes() == []


def test_a_start_waits_for_capacity(tenants_daemon, monkeypatch):
    token = tenants_daemon.create_tenant("small", max_sandboxes=1)["token"]
    monkeypatch.setenv("FORKD_URL", tenants_daemon.base_url)
    monkeypatch.setenv("FORKD_TOKEN", token)
    with ThreadPoolExecutor() as threads:
        with ForkdSandbox.create():
            second = threads.submit(ForkdSandbox.create)
            eventually(
                lambda: (
                    second.done()
                    or any(t["usage"]["queued"] for t in tenants_daemon.list_tenants())
                )
            )
        with second.result() as backend:
            assert backend.execute("echo up").output == "up\n"
