"""E2B's own packages against the daemon: sandboxes, commands, files and who may reach them."""

import asyncio
import time
from datetime import datetime, timezone

import e2b
import httpx
import pytest
from e2b.sandbox.commands.command_handle import PtySize

from support import PATIENCE_SECS, e2b_variables, eventually, run

pytestmark = pytest.mark.usefixtures("e2b_daemon")
SERVER = "python3 -m http.server 8000 --bind 127.0.0.1"


def create(**options):
    return e2b.Sandbox.create("python", **options)


def test_commands_and_files(daemon):
    with create(envs={"A": "1", "B": "1"}, metadata={"job": "a&b=c %41"}) as sb:
        done = sb.commands.run("echo $A$B $E2B_SANDBOX_ID $(whoami) $PWD", envs={"B": "2"})
        assert done.stdout == f"12 {sb.sandbox_id} user /home/user\n"
        with pytest.raises(e2b.CommandExitException) as failed:
            sb.commands.run("whoami >&2; exit 3", user="root")
        assert (failed.value.exit_code, failed.value.stderr) == (3, "root\n")
        with pytest.raises(e2b.TimeoutException):
            sb.commands.run("sleep 600", timeout=1)
        eventually(lambda: sb.commands.list() == [])

        cat = sb.commands.run("cat", background=True, stdin=True, timeout=0)
        assert [(each.pid, each.args[-1]) for each in sb.commands.list()] == [(cat.pid, "cat")]
        sb.commands.send_stdin(cat.pid, "żółw")
        sb.commands.close_stdin(cat.pid)
        assert cat.wait().stdout == "żółw"
        assert sb.commands.kill(cat.pid) is False

        sb.files.make_dir("notes")
        watch, content = sb.files.watch_dir("notes"), bytes(range(256)) * 4096
        sb.files.write("notes/a b%.bin", content, metadata={"kind": "test"}, gzip=True)
        first = watch.get_new_events()[0]
        assert (first.name, first.type) == ("a b%.bin", e2b.FilesystemEventType.CREATE)
        watch.stop()
        moved = sb.files.rename("notes/a b%.bin", "notes/c")
        assert (moved.path, moved.owner, moved.mode) == ("/home/user/notes/c", "user", 0o644)
        assert [(each.name, each.metadata) for each in sb.files.list("notes")] == [
            ("c", {"kind": "test"})
        ]
        assert sb.files.read("~/notes/c", format="bytes") == content
        sb.files.remove("notes")
        with pytest.raises(e2b.FileNotFoundException):
            sb.files.read("notes/c")
        sb.files.write("/app/x.py", "pass")
        assert sb.commands.run("stat -c %U /app /app/x.py").stdout == "user\nuser\n"

        query = e2b.SandboxQuery(metadata={"job": "a&b=c %41"})
        assert [each.sandbox_id for each in e2b.Sandbox.list(query).next_items()] == [sb.sandbox_id]
        assert [(each["id"], each["labels"]) for each in daemon.list_sandboxes()] == [
            (sb.sandbox_id, {"job": "a&b=c %41"})
        ]
        (sample,) = sb.get_metrics()
        assert 0 < sample.mem_used < sample.mem_total <= 512 << 20
    assert (sb.is_running(), sb.kill()) == (False, False)


def test_async_client_with_a_terminal_a_watch_and_a_death():
    async def main():
        async with await e2b.AsyncSandbox.create("python") as sb:
            screen, changed = [], asyncio.Queue()
            watch = await sb.files.watch_dir(".", changed.put_nowait, recursive=True)
            shell = await sb.pty.create(PtySize(rows=24, cols=80), screen.append)
            await sb.pty.resize(shell.pid, PtySize(rows=30, cols=123))
            await sb.pty.send_stdin(shell.pid, b"echo w$(tput cols); touch made; exit 0\n")
            await shell.wait()
            assert b"w123" in b"".join(screen)
            while (await asyncio.wait_for(changed.get(), PATIENCE_SECS)).name != "made":
                pass
            await watch.stop()

            sleeper = await sb.commands.run("sleep 600", background=True, timeout=0)
            await sb.kill()
            with pytest.raises(e2b.TimeoutException, match="was killed"):
                await sleeper.wait()

    asyncio.run(main())


def test_forks_and_snapshots_keep_processes():
    with create(timeout=600) as sb:
        sb.files.write("mark", "source")
        sleeper = sb.commands.run("sleep 600", background=True, timeout=0)
        first, second = sb.fork(count=2)
        with first, second:
            first.files.write("mark", "first")
            assert [each.files.read("mark") for each in (sb, first, second)] == [
                "source",
                "first",
                "source",
            ]
            assert [each.pid for each in second.commands.list()] == [sleeper.pid]
            assert second.commands.run("echo $E2B_SANDBOX_ID").stdout == f"{second.sandbox_id}\n"
            pages = e2b.Sandbox.list(limit=2)
            newest, rest = pages.next_items(), pages.next_items()
            assert (len(newest), [each.sandbox_id for each in rest]) == (2, [sb.sandbox_id])
            assert not pages.has_next
            saved = first.create_snapshot().snapshot_id
        with e2b.Sandbox.create(saved) as restored:
            assert restored.files.read("mark") == "first"
        assert [each.snapshot_id for each in e2b.Sandbox.list_snapshots().next_items()] == [saved]
        assert [e2b.Sandbox.delete_snapshot(saved) for _ in range(2)] == [True, False]


def test_a_timeout_kills_or_pauses(daemon):
    with create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as sb, create() as other:
        sb.commands.run("echo kept >/dev/shm/memory")
        sb.set_timeout(0)
        eventually(lambda: sb.get_info().state == e2b.SandboxState.PAUSED)
        assert sb.files.read("/dev/shm/memory") == "kept\n"
        assert sb.get_info().end_at > datetime.now(timezone.utc)

        assert [other.pause() for _ in range(2)] == [True, False]
        assert not other.is_running()
        assert other.connect(timeout=1000).is_running()
        assert other.get_info().end_at.timestamp() > time.time() + 600
        other.set_timeout(0)
        eventually(lambda: [each["id"] for each in daemon.list_sandboxes()] == [sb.sandbox_id])


@pytest.mark.slow
def test_a_pause_without_memory_boots_the_disk():
    with create() as sb:
        sb.commands.run("echo kept >file; touch /dev/shm/memory")
        sb.pause(keep_memory=False)
        sb.connect()
        assert (sb.files.read("file"), sb.files.exists("/dev/shm/memory")) == ("kept\n", False)


def test_every_way_in_needs_a_token_of_that_sandbox(daemon):
    def status(path, port=None, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if port:
            headers |= {"E2b-Sandbox-Id": sb.sandbox_id, "E2b-Sandbox-Port": str(port)}
        return httpx.get(daemon.base_url + path, headers=headers, timeout=60).status_code

    with create(network={"deny_out": [e2b.ALL_TRAFFIC]}) as sb, sb.fork()[0] as fork:
        sb.files.write("secret", "text")
        sb.commands.run(SERVER, background=True, timeout=0)
        access, traffic = sb._envd_access_token, sb.traffic_access_token
        eventually(lambda: status("/secret", 8000, E2b_Traffic_Access_Token=traffic) == 200)
        for port, path in [(49983, "/files?path=secret"), (49999, "/contexts"), (8000, "/secret")]:
            refused = 401 if port == 49983 else 403
            assert status(path, port, X_Access_Token=access) == 200
            assert status(path, port) == refused
            assert status(path, port, X_Access_Token=fork._envd_access_token) == refused
            assert status(path, port, X_Access_Token=traffic) == refused
            assert status(path, port, E2b_Traffic_Access_Token=fork.traffic_access_token) == refused
        assert status("/files?path=secret", 49983, E2b_Traffic_Access_Token=traffic) == 401
        assert status("/secret", Host=sb.get_host(8000), E2b_Traffic_Access_Token=traffic) == 200
        assert status("/secret", Host=sb.get_host(8000)) in (401, 404)
        assert status("/", 8001, X_Access_Token=access) == 502
        assert status("/v2/sandboxes", X_Api_Key=access) == status("/v2/sandboxes") == 401

        url = sb.download_url("secret", use_signature_expiration=600)
        assert httpx.get(url).text == "text"
        assert httpx.get(url.replace("path=secret", "path=.profile")).status_code == 401
        assert httpx.post(url, files={"file": b"other"}).status_code == 401
        assert httpx.get(sb.download_url("secret", use_signature_expiration=-9)).status_code == 401
        httpx.post(fork.upload_url("secret"), files={"file": b"fork's"}).raise_for_status()
        assert (sb.files.read("secret"), fork.files.read("secret")) == ("text", "fork's")


def test_a_create_that_is_sent_again_makes_one_sandbox(daemon, e2b_daemon):
    headers = {"X-API-Key": e2b_daemon["E2B_API_KEY"], "Idempotency-Key": "one"}
    first, second = (
        httpx.post(
            daemon.base_url + "/v2/sandboxes",
            json={"templateID": "python"},
            headers=headers,
            timeout=PATIENCE_SECS,
        )
        for _ in range(2)
    )
    assert (second.status_code, second.json()) == (201, first.json())
    daemon.kill_sandbox(first.json()["sandboxID"])


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: e2b.Sandbox.create("absent"), "absent"),
        (lambda: create(network={"allow_out": ["a.example"], "deny_out": ["192.0.2.1"]}), "beside"),
        (lambda: create(network={"mask_request_host": "a.example"}), "maskRequestHost"),
        (lambda: create(timeout=-1), "timeout is -1"),
        (lambda: e2b.Volume.list(), "does not support GET /volumes"),
        (lambda: create(api_key="e2b_00"), "forkd e2b env"),
    ],
)
def test_a_refusal_names_its_cause(attempt, cause):
    with pytest.raises(Exception, match=cause) as refused:
        attempt()
    assert refused.type.__module__ == "e2b.exceptions"


@pytest.mark.slow
def test_a_template_is_built_and_its_server_runs(tmp_path):
    (tmp_path / "index.html").write_text("hello")
    start = e2b.Template(file_context_path=tmp_path).from_template("python")
    template = (
        start.set_workdir("/srv/site")
        .copy("index.html", "./")
        .set_envs({"WORD": "there"})
        .run_cmd("echo ' '$WORD >>index.html")
        .set_start_cmd(SERVER, "curl -fs localhost:8000")
    )
    e2b.Template.build(template, "site:v1", cpu_count=1, memory_mb=512)
    assert [e2b.Template.exists(name) for name in ("site", "absent")] == [True, False]
    with e2b.Sandbox.create("site:v1") as sb:
        assert sb.commands.run("curl -s localhost:8000").stdout == "hello there\n"


@pytest.mark.slow
def test_tenants_and_a_restart(tenants_daemon, monkeypatch):
    admin = tenants_daemon
    monkeypatch.setenv("FORKD_LISTEN", admin.base_url.removeprefix("http://"))
    tenants = [admin.create_tenant(name, max_sandboxes=1) for name in ("acme", "other")]
    ours, theirs = (
        e2b_variables(FORKD_URL=admin.base_url, FORKD_TOKEN=each["token"]) for each in tenants
    )
    for name, value in ours.items():
        monkeypatch.setenv(name, value)
    sb = create(timeout=3600)
    with pytest.raises(e2b.RateLimitException, match="max_sandboxes"):
        create()
    assert e2b.Sandbox.list(api_key=theirs["E2B_API_KEY"]).next_items() == []
    with pytest.raises(e2b.SandboxNotFoundException):
        e2b.Sandbox.connect(sb.sandbox_id, api_key=theirs["E2B_API_KEY"])

    sleeper = sb.commands.run("sleep 3600", background=True, timeout=0)
    sleeper.disconnect()
    run("forkd", "stop")
    run("forkd", "ls")
    assert [each.pid for each in sb.commands.list()] == [sleeper.pid]

    url = sb.download_url(".profile")
    assert httpx.get(url).status_code == 200
    admin.revoke_token("acme", tenants[0]["tokens"][0]["id"])
    assert httpx.get(url).status_code == 401
    with pytest.raises(e2b.AuthenticationException, match="revoked"):
        sb.files.read(".profile")
