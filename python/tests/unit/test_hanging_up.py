import threading

from websockets.sync.server import serve

from forkd._threads.network import WebSocket


def test_hanging_up_as_data_comes_in_logs_nothing(caplog):
    arrived, closed = threading.Event(), threading.Event()

    def talk(connection):
        connection.send(connection.recv())
        closed.wait()

    with serve(talk, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever).start()
        client = WebSocket()
        client.open(f"ws://127.0.0.1:{server.socket.getsockname()[1]}", {"proxy": None})
        connection = client._connection
        protocol, receive = connection.protocol, connection.protocol.receive_data

        def receive_after_the_end(data):
            protocol.receive_eof()
            arrived.set()
            receive(data)

        protocol.receive_data = receive_after_the_end
        client.send("late")
        arrived.wait()
        connection.recv_events_thread.join()
        closed.set()
        client.abort()
    assert [each for each in caplog.records if each.name != "websockets.server"] == []
