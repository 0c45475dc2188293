import inspect
import os
import re
from pathlib import Path

import forkd
from support import pages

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


def documented(names):
    """Keeps the names of which the manual has every word, and one of each sync and async pair."""
    words = {word for page in pages() for word in re.findall(r"\w+", page.read_text())}
    return {
        name
        for name in names
        if not (name.startswith("Async") and "." in name and name.removeprefix("Async") in names)
        # A member is shown on an instance, without the name of its class.
        and set(re.findall(r"(?<=[.:])[a-z]\w*", name, re.IGNORECASE)) <= words
    }


def test_released_names_stay():
    present = {each for name in forkd.__all__ for each in names_in(name, getattr(forkd, name))}
    released = set(RELEASED.read_text().splitlines())
    assert not released - present, "users rely on these, which have gone or changed"
    added = documented(present) - released
    if IS_RECORDING:
        RELEASED.write_text("".join(f"{name}\n" for name in sorted(released | added)))
    else:
        assert not added, "the docs show these, so `make names` must record them"
