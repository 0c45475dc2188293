import datetime as dt
import json
import math
import random
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from forkd import EvalError, EvalResult, Sandbox, TransferError, _values
from forkd._functions import value_of

SCALARS = [
    *(None, True, False, 0, -1, 2**53, -(2**63), 10**40, 1.5, -0.0, 1.0, math.inf, -math.inf, 2j),
    *(
        "",
        "é😀",
        "~",
        "~#set",
        "~b",
        "^",
        "`",
        "\ud800",
        b"",
        b"\xff\0",
        Decimal("1.10"),
        UUID(int=5),
    ),
    *(
        dt.date(2020, 2, 29),
        dt.time(1, 2, 3, 4),
        dt.timedelta(-1, 2, 3),
        dt.datetime(2020, 1, 2, 3),
    ),
    dt.datetime(2020, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=-3))),
    dt.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
]
ARRAYS = [
    np.arange(6).reshape(2, 3).T,
    np.array(1.5, ">f4"),
    np.zeros((0, 3)),
    np.array(["a", "bc"]),
    np.array(["2020-01-01T00:00:00.000000001", "NaT"], "M8[ns]"),
    np.array([(1, [2, 3])], [("a", "i2"), ("b", "f8", (2,))]),
    np.array([[{"a": 1}, None]], object),
]
TIMES = pd.to_datetime(["2020-01-01", None])
FRAME = pd.DataFrame(
    {
        "int": [1, 2],
        "text": ["a", None],
        "time": TIMES,
        "zoned": TIMES.tz_localize("UTC").tz_convert("Asia/Tokyo"),
        "nullable": pd.array([1, None], "Int16"),
        "kind": pd.Categorical(["b", None], ["b", "a"], ordered=True),
    }
)
FRAMES = [FRAME, FRAME.set_index(["int", "text"]), FRAME[["int", "int"]], FRAME[:0], pd.DataFrame()]


def again(value):
    return _values.loads(_values.dumps(value))


def nested(chance, depth):
    kind = chance.choice([list, tuple, set, frozenset, dict, None][: 6 if depth < 3 else 5])
    if not depth or kind is None:
        return chance.choice(SCALARS)
    keys = chance.sample(SCALARS, chance.randrange(3))
    if kind is dict:
        return {key: nested(chance, depth - 1) for key in keys}
    return kind(keys[:1] if "set" in kind.__name__ else [nested(chance, depth - 1) for _ in keys])


def test_plain_data_keeps_its_types():
    chance = random.Random(1)
    for value in [*SCALARS, math.nan, *(nested(chance, 3) for _ in range(500))]:
        assert repr(again(value)) == repr(value)


def test_it_is_transit():
    assert json.loads(_values.dumps({"a": {b"1"}, "~": math.nan, 7: None})) == {
        "~#cmap": ["a", {"~#set": ["~bMQ=="]}, "~~", "~zNaN", 7, None]
    }
    assert _values.dumps(1) == '{"~#\'": 1}'


@pytest.mark.parametrize("array", ARRAYS)
def test_arrays(array):
    np.testing.assert_array_equal(again(array), array, strict=True)
    assert again(array).flags.writeable


def test_frames_series_and_their_scalars():
    for frame in FRAMES:
        pd.testing.assert_frame_equal(again(frame), frame, check_dtype=len(frame) > 0)
    pd.testing.assert_series_equal(again(FRAME["kind"]), FRAME["kind"])
    for scalar in (pd.Timestamp(1), pd.Timedelta(1), np.datetime64(1, "ns"), np.longdouble(1) / 3):
        assert repr(again(scalar)) == repr(scalar)
    assert repr(again([np.int8(1), np.True_, pd.NA])) == "[1, True, None]"


def test_what_is_not_data_is_named_with_its_place():
    loop = []
    loop.append(loop)
    for value, cause in [
        ({"a": [1, print]}, r"value\['a'\]\[1\]: a builtin_function_or_method is not data"),
        (loop, "holds itself"),
        (np.ma.array([1], mask=[True]), "MaskedArray"),
        (pd.Series(pd.period_range("2020", periods=1)), "astype"),
    ]:
        with pytest.raises(TypeError, match=cause):
            _values.dumps(value)


@pytest.mark.parametrize(
    "text",
    [
        "[" * 100_000,
        '"~"',
        '{"~#eval": ["1"]}',
        '{"~#ndarray": ["|O", [1], "~bQUFBQUFBQUE="]}',
        '{"~#ndarray": [[{"~#tuple": ["a", "|O"]}], [1], "~bQUFBQUFBQUE="]}',
        '{"~#ndarray": ["<i8", [1000000000000], 1000000000000]}',
        '{"~#datetime": ["2020-01-01T00:00:00+00:00", "../../../etc/passwd"]}',
        '{"~#series": [{"~#range-index": [0, 1000000000000, 1, null]}, null, ["plain", 1]]}',
        '{"~#series": [{"~#range-index": [0, 1000000000000, 1, null]}, null, ["plain", [1]]]}',
    ],
    ids=range(9),
)
def test_a_malformed_reply_is_an_error(text):
    with pytest.raises(TransferError, match="cannot be read"):
        value_of(EvalResult(result=text, exit_code=0))


def test_values_cross_between_versions_of_python_numpy_and_pandas(controller):
    with Sandbox("python-data", timeout=120) as sb:
        assert sb.value("import sys; sys.version_info[:2], pd.__version__[0]") == ((3, 11), "1")
        assert repr(sb.call(lambda each: each, SCALARS[:-1])) == repr(SCALARS[:-1])
        for back, array in zip(sb.call(lambda each: each, ARRAYS), ARRAYS, strict=True):
            np.testing.assert_array_equal(back, array, strict=True)
        sent = FRAME.drop(columns=["time", "zoned"])
        pd.testing.assert_frame_equal(sb.call(pd.DataFrame.copy, sent), sent)
        table = sb.value("pd.DataFrame({'n': [1, 2]}, pd.to_datetime(['2020', '2021'], utc=True))")
        assert table["n"]["2021-01-01"] == 2
        assert sb.value("import asyncio; await asyncio.sleep(0, {1})") == {1}
        assert sb.value("x = 1") is None
        with pytest.raises(TransferError, match=r"value\[0\]: a module is not data"):
            sb.value("[sys]")
        with pytest.raises(EvalError, match="ZeroDivisionError"):
            sb.value("1 / 0")
