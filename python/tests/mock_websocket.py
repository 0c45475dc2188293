"""The mock daemon's end of a websocket."""

import json

from websockets.protocol import SERVER, Protocol
from websockets.utils import accept_key

from support import PATIENCE_SECS

EXIT = {"type": "exit", "exit_code": 0, "timed_out": False, "error": None, "has_result": False}


class MockWebSocket:
    def __init__(self, handler):
        self.socket, self.protocol, self.frames = handler.connection, Protocol(SERVER), []
        self.socket.settimeout(PATIENCE_SECS)
        self.path, self.offset = handler.path, 0
        handler.send_response(101)
        handler.send_header("Upgrade", "websocket")
        handler.send_header("Connection", "Upgrade")
        handler.send_header(
            "Sec-WebSocket-Accept", accept_key(handler.headers["Sec-WebSocket-Key"])
        )
        handler.end_headers()

    def receive(self):
        """The client's next message, or None once it has left."""
        while not self.frames:
            data = self.socket.recv(1 << 16)
            if not data:
                return None
            self.protocol.receive_data(data)
            self.frames += self.protocol.events_received()
        frame = self.frames.pop(0)
        return json.loads(bytes(frame.data)) if frame.opcode.name == "TEXT" else None

    def attach(self):
        request = self.receive()
        self.offset = request["offset"]
        self.send({"type": "attached", "process": {}})
        return request

    def send(self, message):
        if isinstance(message, bytes):
            self.protocol.send_binary(message)
        else:
            self.protocol.send_text(json.dumps(message).encode())
        self.socket.sendall(b"".join(self.protocol.data_to_send()))

    def output(self, data, stream=0):
        self.send(bytes([stream]) + self.offset.to_bytes(8, "big") + data)
        self.offset += len(data)

    def linger(self):
        """Return what the client says until it leaves."""
        return list(iter(self.receive, None))


def says(*items):
    """A talk that attaches and sends stdout's bytes, (stream, bytes) and messages."""

    def talk(websocket):
        websocket.attach()
        for item in items:
            if callable(item):
                item()
            elif isinstance(item, dict):
                websocket.send(item)
                websocket.offset = item.get("to", websocket.offset)
            elif isinstance(item, tuple):
                websocket.output(item[1], item[0])
            else:
                websocket.output(item)
        websocket.linger()

    return talk
