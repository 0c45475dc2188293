"""Run in a guest's interpreter: serves its channel with no protocol, in the agent's place."""

import ctypes
import os
import signal
import socket
import time

PORT = 53
PIDFD_GETFD = 438
BLOCK = 256 << 10


def take_channel(agent: int) -> int:
    for name in os.listdir(f"/proc/{agent}/fd"):
        if os.path.realpath(f"/proc/{agent}/fd/{name}").startswith("/dev/vport"):
            # A serial port cannot be opened twice.
            port: int = ctypes.CDLL(None).syscall(PIDFD_GETFD, os.pidfd_open(agent), int(name), 0)
            os.kill(agent, signal.SIGSTOP)
            os.set_blocking(port, True)
            return port
    listener = socket.socket(socket.AF_VSOCK)
    listener.bind((socket.VMADDR_CID_ANY, PORT))
    listener.listen()
    return listener.accept()[0].detach()


def serve(channel: int) -> None:
    """An order is one byte: s sends a block, r receives one, and any other is sent back."""
    block = memoryview(bytearray(BLOCK))
    while True:
        order, done = os.read(channel, 1), 0
        if not order:  # no host is connected yet
            time.sleep(0.01)
        elif order not in b"sr":
            os.write(channel, order)
        while order == b"s" and done < BLOCK:
            done += os.write(channel, block[done:])
        while order == b"r" and done < BLOCK:
            done += os.readv(channel, [block[done:]])


def start() -> None:
    agent = os.getppid()
    if os.fork() == 0:
        time.sleep(0.5)  # for the agent to answer the call that this is part of
        serve(take_channel(agent))


start()
