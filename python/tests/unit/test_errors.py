import pickle
import re
from urllib.error import URLError

import pytest

import forkd
from forkd import Controller, ControllerError, ForkdError, Sandbox
from mock_daemon import HANG_UP, failure
from support import ROOT


def refusal_of(daemon, reply):
    daemon.script.append(reply)
    with pytest.raises(ControllerError) as raised:
        Sandbox.connect("sb-1")
    return raised.value


def test_every_code_of_the_daemon_has_its_own_public_class(daemon):
    codes = re.findall(r'Class = "(\w+)"', (ROOT / "core/errdefs/errdefs.go").read_text())
    classes = {type(refusal_of(daemon, failure(400, code))) for code in codes} - {ControllerError}
    assert len(classes) == len(codes) > 0
    assert {each.__name__ for each in classes} <= set(forkd.__all__)


def test_a_refusal_keeps_the_reply_even_through_pickle(daemon):
    error = refusal_of(daemon, failure(404, "not_found", "sandbox sb-1 not found"))
    error = pickle.loads(pickle.dumps(error))
    assert isinstance(error, forkd.NotFoundError)
    assert isinstance(error, RuntimeError)
    assert (error.status, error.code) == (404, "not_found")
    assert error.url == f"{daemon.url}/v1/sandboxes/sb-1"
    assert str(error).startswith(error.body["error"])


@pytest.mark.parametrize(
    ("reply", "body"),
    [
        ((502, b"Bad Gateway"), "Bad Gateway"),
        ((302, b""), ""),
        ((200, b"<html>"), "<html>"),
        ((200, {"id": 1}), {"id": 1}),
        ((429, {"code": "newer"}), {"code": "newer"}),
    ],
)
def test_a_strange_reply_is_a_plain_controller_error(daemon, reply, body):
    error = refusal_of(daemon, reply)
    assert (type(error), error.body) == (ControllerError, body)
    assert repr(body) in str(error)


def test_a_refused_connection_is_a_url_error(daemon):
    daemon.stop()
    with pytest.raises(URLError, match=f"^the daemon at {daemon.url} cannot be reached") as raised:
        Controller().list_sandboxes()
    assert isinstance(raised.value, ForkdError)


def test_a_call_that_could_run_twice_is_not_sent_again(daemon):
    daemon.script.append(HANG_UP)
    with pytest.raises(forkd.DaemonConnectionError, match="broke"):
        Controller().branch_sandbox("sb-1")
    assert len(daemon.requests) == 1
