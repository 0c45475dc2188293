"""Does in a child's interpreter what os.fork() would have done, and reseeds its generators.

The agent has renewed the kernel's randomness and OpenSSL's already. Unlike after os.fork(),
the pid is the same and the other threads live on.
"""

from __future__ import annotations

import functools
import os
import random
import signal
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

# The kinds of renewal, as in python.go. Each is also the signal that asks for it.
TEMPLATE, KEEP_SEEDS, ALL = KINDS = 61, 62, 63
TWISTER_WORDS = 624
STANDARD_LIBRARY = os.path.join(os.path.dirname(random.__file__), "")

if TYPE_CHECKING:  # Python 3.8 cannot evaluate it
    Hook = Callable[[], object]


class Renewal:
    def __init__(self) -> None:
        # The `before` and `after_in_child` of each call of os.register_at_fork.
        self.hooks: list[tuple[Hook | None, Hook]] = []
        self.has_forked = False
        # The signal that has done its part of the renewal whose message is yet to come.
        self.signalled = 0

    def install(self) -> None:
        for kind in KINDS:
            signal.signal(kind, self.on_signal)
        register = os.register_at_fork
        register(after_in_parent=lambda: setattr(self, "has_forked", True))

        @functools.wraps(register)
        def register_at_fork(**hooks: Any) -> None:
            register(**hooks)
            caller = sys._getframe(1).f_globals.get("__file__") or ""
            if suits_live_threads(hooks.get("after_in_child"), caller):
                self.hooks.append((hooks.get("before"), hooks["after_in_child"]))

        os.register_at_fork = register_at_fork

    def on_signal(self, kind: int, _: object) -> None:
        """A `before` hook must wait, since it may take a lock that the interrupted code holds."""
        self.renew(kind)
        self.signalled = kind

    def on_message(self, kind: int) -> None:
        signalled, self.signalled = self.signalled, 0
        if signalled != kind:
            self.renew(kind)
        if self.hooks and kind != TEMPLATE:
            paired = [(before, after) for before, after in self.hooks if before is not None]
            for hook in [before for before, _ in reversed(paired)] + [after for _, after in paired]:
                call_quietly(hook)

    def renew(self, kind: int) -> None:
        if kind != KEEP_SEEDS:
            call_quietly(reseed)
        if self.has_forked:
            call_quietly(lambda: signal_workers(kind))
        if self.hooks and kind != TEMPLATE:
            for before, after in self.hooks[:]:
                if before is None:
                    call_quietly(after)


def call_quietly(function: Hook) -> None:
    try:
        function()
    except (Exception, SystemExit):  # the user's hook, or a module that is half imported
        traceback.print_exc()


def suits_live_threads(hook: Hook | None, caller: str) -> bool:
    """The standard library's hooks write off the other threads, and reset locks that they hold."""
    is_standard = caller.startswith(STANDARD_LIBRARY) and "-packages/" not in caller
    resets_lock = getattr(hook, "__qualname__", "").lower().endswith("lock._at_fork_reinit")
    return hook is not None and not is_standard and not resets_lock


def reseed() -> None:
    random.seed()
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is not None:
        try:
            # Setting the whole state runs a fraction of the code that seed() does.
            key = memoryview(os.urandom(4 * TWISTER_WORDS)).cast("I")
            numpy_random.set_state(("MT19937", key, TWISTER_WORDS, 0, 0.0))
        except (TypeError, ValueError):  # another generator was put in its place
            numpy_random.seed()
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.manual_seed(int.from_bytes(os.urandom(8), "little"))


def signal_workers(kind: int) -> None:
    """Pass a renewal on to the forks of this process, such as a multiprocessing pool's."""
    with open("/proc/self/cgroup") as own:
        group = own.read().strip().rpartition("0::")[2]
    with open(f"/sys/fs/cgroup{group}/cgroup.procs") as members:
        pids = members.read().split()
    for pid in pids:
        try:
            with open(f"/proc/{pid}/status", "rb") as file:
                status = dict(line.split(b":", 1) for line in file)
            # One that has run another program since then has lost the handler.
            if (
                int(status[b"PPid"]) == os.getpid()
                and int(status[b"SigCgt"], 16) >> (kind - 1) & 1
                and os.readlink(f"/proc/{pid}/exe") == os.readlink("/proc/self/exe")
            ):
                os.kill(int(pid), kind)
        except OSError:  # it has ended
            continue


def adapt_tempfile(tempfile: Any) -> None:
    """Its names come from a generator that it replaces only when the pid changes."""
    tempfile._Random, tempfile._name_sequence = random.SystemRandom, None
