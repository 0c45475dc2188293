import socket
import ssl
import threading
import time

import pytest

from forkd import Controller, ControllerError, DaemonConnectionError, DaemonTimeoutError, UsageError
from forkd._sync import client
from mock_daemon import HANG_UP, CutShort
from mock_websocket import EXIT, says
from support import run, run_python

# Reached only through a mock that stands in as the proxy.
REMOTE_URL = "http://daemon.invalid:8889"


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "token").write_text("\ufefffrom-the-file\r\n", "utf-8")


def test_calls_share_one_connection(daemon):
    for _ in range(3):
        Controller().list_sandboxes()
    assert len({request.client_port for request in daemon.requests}) == 1


def test_a_connection_that_the_daemon_has_closed_is_replaced(daemon):
    Controller().list_sandboxes()
    daemon.requests[0].socket.shutdown(socket.SHUT_RDWR)
    assert Controller().list_sandboxes() == []
    assert len({request.client_port for request in daemon.requests}) == 2


def test_a_refusal_that_comes_before_the_end_of_the_body_is_reported():
    def refuse():
        with listener.accept()[0] as connection:
            connection.recv(1)
            connection.sendall(b"HTTP/1.1 413 \r\nContent-Length: 2\r\n\r\n{}")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=refuse).start()
        controller = Controller(f"http://127.0.0.1:{listener.getsockname()[1]}")
        with pytest.raises(ControllerError) as raised:
            controller.eval_code("s", "#" * (32 << 20))
    assert raised.value.status == 413


@pytest.mark.parametrize("lost", [HANG_UP, (200, CutShort(b"{"))])
def test_a_call_whose_reply_is_lost_is_sent_again_with_its_key(daemon, lost):
    daemon.script += [lost, lost]
    for _ in range(2):
        assert Controller().exec_command("s", ["true"])["exit_code"] == 0
    first, second, third, other = (each.headers["Idempotency-Key"] for each in daemon.requests)
    assert first == second == third != other


def test_sending_again_comes_to_an_end(daemon, monkeypatch):
    monkeypatch.setattr(client, "_RETRY_SECS", 0.0)
    daemon.script.append(HANG_UP)
    with pytest.raises(DaemonConnectionError, match="broke"):
        Controller().spawn_sandboxes("t", 1)


def test_a_forked_process_opens_its_own_connection(daemon):
    program = """
import os, forkd
forkd.Controller().list_sandboxes()
if os.fork():
    os.wait()
forkd.Controller().list_sandboxes()
"""
    run_python("-c", program)
    before, child, after = (request.client_port for request in daemon.requests)
    assert before == after != child


@pytest.mark.parametrize(
    "call",
    [
        lambda c: c.exec_command("s", ["true"], 120),
        lambda c: c.exec_command("s", ["true"], 0),
        lambda c: c.eval_code("s", "1", 120),
        lambda c: c.spawn_sandboxes("t", 1000),
        lambda c: c.create_snapshot("t"),
        lambda c: c.branch_sandbox("s"),
        lambda c: c.compact_snapshot("t", "u"),
        lambda c: c.suspend_workspace("w"),
        # These may have to wake the sandbox first.
        lambda c: c.eval_code("s", "1", 0.01),
        lambda c: c.ping_sandbox("s"),
    ],
)
def test_the_http_limit_never_beats_the_work(daemon, call):
    controller = Controller()
    controller.list_sandboxes()  # connects under the usual limit
    controller.timeout = 0.03
    daemon.script.append(lambda _: time.sleep(0.1) or (200, "late"))
    assert call(controller) == "late"


def test_a_silent_daemon_times_out(daemon):
    over = threading.Event()
    daemon.script.append(lambda _: over.wait() and HANG_UP)
    try:
        with pytest.raises(DaemonTimeoutError) as raised:
            Controller(timeout=0.05).list_sandboxes()
    finally:
        over.set()
    assert isinstance(raised.value, TimeoutError)


@pytest.mark.usefixtures("token_file")
def test_the_argument_beats_the_variable_which_beats_the_file(daemon, monkeypatch):
    Controller(token="given\n").list_sandboxes()
    Controller().list_sandboxes()
    monkeypatch.delenv("FORKD_TOKEN")
    Controller().list_sandboxes()
    sent = [request.headers["Authorization"] for request in daemon.requests]
    assert sent == ["Bearer given", "Bearer from-the-variable", "Bearer from-the-file"]


@pytest.mark.usefixtures("token_file")
def test_only_a_remote_url_uses_the_proxy_and_it_gets_no_local_token(start_mock, monkeypatch):
    proxy, local = start_mock(), start_mock()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    Controller(local.url).list_sandboxes()
    Controller(REMOTE_URL).list_sandboxes()
    [proxied] = proxy.requests
    assert proxied.path == f"{REMOTE_URL}/v1/sandboxes"
    assert "Authorization" not in proxied.headers
    assert len(local.requests) == 1


@pytest.mark.parametrize("url", ["localhost:8889", "ftp://x", "http://", "http://x:y", "http://["])
def test_a_malformed_url_is_named(url):
    with pytest.raises(UsageError, match="is not like http"):
        Controller(url)


def test_a_malformed_token_is_refused_and_not_shown(daemon):
    with pytest.raises(UsageError, match="token") as raised:
        Controller(token="secret\nX: y")
    assert "secret" not in str(raised.value)


def test_https_trusts_forkd_ca_cert(api, start_mock, monkeypatch, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    flags = "-x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    run("openssl", "req", *flags.split(), "-out", cert, "-keyout", key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)
    daemon = start_mock(tls)
    url = daemon.url

    with pytest.raises(DaemonConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
        Controller(url).list_sandboxes()
    monkeypatch.setenv("FORKD_CA_CERT", str(tmp_path / "missing.pem"))
    with pytest.raises(UsageError, match="FORKD_CA_CERT"):
        Controller(url).list_sandboxes()
    monkeypatch.setenv("FORKD_CA_CERT", str(cert))
    assert Controller(url).list_sandboxes() == []
    daemon.talks.append(says(b"private", EXIT))
    assert api.Sandbox.connect("sb-1", url=url).commands.start("x").wait().stdout == "private"
    monkeypatch.delenv("FORKD_CA_CERT")
    with pytest.raises(DaemonConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
        api.Sandbox.events(url=url)


def test_a_websocket_uses_the_proxy_when_http_does(api, start_mock, monkeypatch):
    proxy, local = start_mock(), start_mock()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    for mock, url in ((local, local.url), (proxy, f"http://daemon.invalid:{proxy.server_port}")):
        mock.talks.append(says(url.encode(), EXIT))
        assert api.Sandbox.connect("sb-1", url=url).commands.start("x").wait().stdout == url
    assert [request.method for request in proxy.requests] == ["GET", "POST", "CONNECT", "GET"]
