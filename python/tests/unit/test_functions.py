"""The guest's half runs in this process. python/tests/agents has the tests on VMs."""

import sys
from contextlib import contextmanager

import pytest

from forkd import Sandbox, UsageError, _values
from forkd._functions import Parcel


@pytest.fixture
def call(monkeypatch):
    monkeypatch.setitem(sys.modules, "forkd_values", _values)

    def run(function, *args):
        parcel = Parcel(function)
        return eval(parcel.call(parcel.arguments(args, {})), {})

    return run


@contextmanager
def entered(value):
    yield value


class Base:
    def child(self):
        return Derived()


class Derived(Base):
    def child(self):
        return isinstance(super().child(), Derived)


def test_a_function_without_source_goes_as_bytecode(call):
    assert call(eval("lambda n: n + offset", {"offset": 2}), 1) == 3


def test_classes_that_refer_to_each_other_are_each_made_once(call):
    assert call(Derived().child) is True


def test_a_function_that_a_library_has_wrapped(call):
    def use():
        with entered(2) as value:
            return value

    assert call(use) == 2


def test_lambdas_on_one_line_are_told_apart(call):
    functions = [lambda n: n + 2, lambda n: n * 2, lambda n: n + 3, lambda n, f=lambda n: -n: f(n)]
    assert [call(each, 5) for each in functions] == [7, 10, 8, -5]


def test_a_file_that_was_saved_on_windows(call, tmp_path):
    file = tmp_path / "windows.py"
    file.write_bytes('if 1:\r\n\tdef f():\r\n\t\treturn "é" + \\\r\n"!"\r\n'.encode("utf-8-sig"))
    namespace = {}
    exec(compile(file.read_bytes(), file, "exec"), namespace)
    assert call(namespace["f"]) == "é!"


def test_template_gets_a_suggestion():
    with pytest.raises(UsageError, match="did you mean tag"):
        Sandbox(template="python")
