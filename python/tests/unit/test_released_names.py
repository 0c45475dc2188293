import inspect
import os
from pathlib import Path

import forkd

MADE_BY_USERS = ("Sandbox", "AsyncSandbox", "Controller")
RELEASED = Path(__file__).with_name("released.txt")
IS_RECORDING = bool(os.environ.get("FORKD_RECORD_NAMES"))  # each test runs without the variables


def names_in(name, value):
    yield name
    value = getattr(value, "__func__", value)
    if inspect.isclass(value):
        members = dict.fromkeys(getattr(value, "__annotations__", ()))
        for base in reversed(value.__mro__):
            if base.__module__.startswith("forkd"):
                members |= vars(base)
                if base is not value and base.__name__ in forkd.__all__:
                    yield f"{name} is a {base.__name__}"
        if name not in MADE_BY_USERS:
            members.pop("__init__", None)
        for member, inner in members.items():
            if member == "__init__" or not member.startswith("_"):
                yield from names_in(f"{name}.{member}", None if inspect.isclass(inner) else inner)
    elif inspect.isfunction(value):
        parameters = inspect.signature(value).parameters.values()
        described = [
            f"{'*' if each.kind is each.KEYWORD_ONLY else position}:{each.name}"
            for position, each in enumerate(parameters)
            if each.name not in ("self", "cls") and each.kind < each.VAR_KEYWORD
        ]
        yield from (f"{name}({each})" for each in described)


def test_released_names_stay():
    present = {each for name in forkd.__all__ for each in names_in(name, getattr(forkd, name))}
    released = set(RELEASED.read_text().splitlines())
    assert not released - present, "users rely on these, which have gone or changed"
    if IS_RECORDING:
        RELEASED.write_text("".join(f"{name}\n" for name in sorted(present)))
    else:
        assert not present - released, "if these are meant for users, `make names` records them"
