"""A server on loopback that records requests and answers as the daemon would."""

import itertools
import json
import socket
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue
from urllib.parse import urlsplit

from mock_websocket import MockWebSocket

HANG_UP = object()


class CutShort(bytes):
    """The start of a reply, after which the mock hangs up."""


@dataclass
class Request:
    method: str
    path: str
    headers: Message
    body: dict | bytes | None
    client_port: int
    socket: socket.socket


def sandbox_record(sandbox_id, tag="python"):
    return {
        "id": sandbox_id,
        "snapshot_tag": tag,
        "guest_addr": f"{sandbox_id}:8888",
        "state": "running",
        "reason": None,
        "created_at_unix": 1,
        "isolation": "kvm",
        "hypervisor": "firecracker",
        "labels": {},
        "epoch": 0,
        "pid": 7,
        "memory_private_bytes": 1,
        "memory_pss_bytes": 2,
        "from_a_newer_daemon": True,
    }


def process_record(kind="command", **fields):
    return {"id": "p-1", "pid": 9, "args": None, "kind": kind, "running": True, "epoch": 3} | fields


def json_lines(*messages):
    return 200, b"".join(json.dumps(message).encode() + b"\n" for message in messages)


def failure(status, code, message="refused"):
    return status, {"error": message, "code": code}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            is_json = self.headers.get("Content-Type") == "application/json"
            return json.loads(content) if is_json else content or None
        content = b""
        while size := int(self.rfile.readline(), 16):
            content += self.rfile.read(size + 2)[:size]
        self.rfile.readline()
        return content

    def describe(self, body):
        port = self.client_address[1]
        return Request(self.command, self.path, self.headers, body, port, self.connection)

    def handle_request(self):
        body = self.read_body()
        request = self.describe(body)
        if self.headers.get("Upgrade") == "websocket" and self.server.talks:
            self.close_connection = True
            self.server.requests.append(request)
            with suppress(OSError):
                self.server.talks.pop(0)(MockWebSocket(self))
            return
        reply = self.server.answer(request)
        if reply is HANG_UP:
            self.close_connection = True
            return
        status, value = reply
        content = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        self.close_connection = isinstance(content, CutShort)
        self.send_header("Content-Length", str(len(content) + self.close_connection))
        self.end_headers()
        self.wfile.write(content)

    def do_CONNECT(self):
        """As a proxy whose every tunnel leads to itself."""
        self.server.requests.append(self.describe(None))
        self.send_response(200)
        self.end_headers()

    do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = handle_request  # noqa: N815

    def log_message(self, *_):
        """Stay quiet."""


class MockDaemon(ThreadingHTTPServer):
    """`script` holds the next replies, or functions that make them from the request.

    `talks` holds a function for each of the next websockets.
    """

    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests, self.script, self.connections = [], [], []
        self.talks, self.renewals, self.gone = [], SimpleQueue(), set()
        self.numbers = itertools.count()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def process_request(self, request, client_address):
        self.connections.append(request)
        super().process_request(request, client_address)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], ConnectionError):  # a client may hang up
            super().handle_error(request, client_address)

    def stop(self):
        self.shutdown()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def killed(self):
        deletes = (request for request in self.requests if request.method == "DELETE")
        return sorted(urlsplit(request.path).path.rpartition("/")[2] for request in deletes)

    def answer(self, request):
        if request.path == "/v1/sandboxes/renew":
            self.renewals.put(request.body["ids"])
            return 200, {"missing": [each for each in request.body["ids"] if each in self.gone]}
        self.requests.append(request)
        if not self.script:
            return self.usual_answer(request)
        reply = self.script.pop(0)
        return reply(request) if callable(reply) else reply

    def usual_answer(self, request):
        match request.method, urlsplit(request.path).path.split("/")[2:]:
            case "POST", ["sandboxes"]:
                ids = [f"sb-{next(self.numbers)}" for _ in range(request.body["n"])]
                return 201, [sandbox_record(each, request.body["snapshot_tag"]) for each in ids]
            case "POST", ["sandboxes", _, "fork"]:
                ids = [f"sb-{next(self.numbers)}" for _ in range(request.body["n"])]
                return 201, [sandbox_record(each) for each in ids]
            case "POST", ["sandboxes", _, "branch"]:
                return 201, {"tag": request.body.get("tag", "made-up")}
            case "GET", ["sandboxes", sandbox_id]:
                return 200, sandbox_record(sandbox_id)
            case "GET", [_]:
                return 200, []
            case "POST", ["sandboxes", sandbox_id, "eval"]:
                return 200, {"result": sandbox_id, "error": None, "exit_code": 0}
            case "POST", ["sandboxes", _, "exec"]:
                return 200, {"stdout": "", "stderr": "", "exit_code": 0}
            case "POST", ["sandboxes", _, "processes"]:
                return 201, process_record("code" if "code" in request.body else "command")
            case "GET", ["sandboxes", _, "processes", _]:
                return 200, process_record()
            case "DELETE", _:
                return 204, b""
        return 200, {"ok": True}
