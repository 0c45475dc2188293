"""Python's data as Transit, in its verbose JSON encoding.

Both ends use this file: the guest's agent embeds it, and runs it under Python 3.8 or later. So it
needs the standard library alone, and imports nothing that the value at hand does not call for.
Decoding builds only the types named here, and runs nothing that the text names.
"""

from __future__ import annotations

import binascii
import json
import re
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

_TAG = "~#"
_SPECIAL_FLOATS = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
# pandas's own types whose items are plain data.
_NULLABLE = r"U?Int\d+|Float\d+|boolean|string"


class UnsendableError(TypeError):
    """`path` is where the part lies within the whole value."""

    path = ""

    def __str__(self) -> str:
        return f"cannot send value{self.path}: {self.args[0]}"


def dumps(value: object) -> str:
    try:
        node = _encode(value)
        return json.dumps(node if isinstance(node, (list, dict)) else {_TAG + "'": node})
    except RecursionError:
        raise UnsendableError("it holds itself, or is nested too deeply") from None


def loads(text: str) -> Any:
    return _decode(json.loads(text))


def _is_a(value: object, module: str, *names: str) -> bool:
    """No value is of a module that has not been imported."""
    found = sys.modules.get(module)
    return found is not None and isinstance(value, tuple(getattr(found, each) for each in names))


def _tagged(tag: str, *parts: object) -> dict[str, Any]:
    return {_TAG + tag: [_encode(part) for part in parts]}


def _encode_part(part: object, key: object) -> Any:
    try:
        return _encode(part)
    except UnsendableError as error:
        error.path = f"[{key!r:.40}]{error.path}"
        raise


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return "~" + value if value.startswith(("~", "^", "`")) else value
    if isinstance(value, int):
        number = int(value)
        return (
            number if abs(number) < 1 << 53 else f"~{'i' if abs(number) < 1 << 63 else 'n'}{number}"
        )
    if isinstance(value, float):
        special = _SPECIAL_FLOATS.get(repr(float(value)))
        return "~z" + special if special else value
    if isinstance(value, (bytes, bytearray, memoryview)):
        return "~b" + binascii.b2a_base64(bytes(value), newline=False).decode()
    if isinstance(value, list):
        return [_encode_part(item, index) for index, item in enumerate(value)]
    if isinstance(value, dict):
        pairs = [(_encode(key), _encode_part(item, key)) for key, item in value.items()]
        if all(isinstance(key, str) for key, _ in pairs):
            return dict(pairs)
        return {_TAG + "cmap": [each for pair in pairs for each in pair]}
    for tag, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {_TAG + tag: _encode([*value])}
    return _encode_object(value)


def _encode_object(value: Any) -> Any:
    if isinstance(value, complex):
        return _tagged("complex", value.real, value.imag)
    if _is_a(value, "numpy", "ndarray", "generic") and not _is_a(value, "numpy.ma", "MaskedArray"):
        return _encode_numpy(value)
    if type(value).__module__.startswith("pandas"):
        return _encode_pandas(value)
    if _is_a(value, "datetime", "datetime", "time"):
        tag = "datetime" if hasattr(value, "year") else "time"
        return _tagged(tag, value.isoformat(), getattr(value.tzinfo, "key", None))
    if _is_a(value, "datetime", "date"):
        return _tagged("date", value.isoformat())
    if _is_a(value, "datetime", "timedelta"):
        return _tagged("timedelta", value.days, value.seconds, value.microseconds)
    if _is_a(value, "decimal", "Decimal"):
        return f"~f{value}"
    if _is_a(value, "uuid", "UUID"):
        return f"~u{value}"
    raise _not_data(value)


def _not_data(value: object) -> UnsendableError:
    return UnsendableError(f"a {type(value).__name__} is not data, so make a dict or a list of it")


def _encode_numpy(value: Any) -> Any:
    numpy, dtype = sys.modules["numpy"], value.dtype
    if isinstance(value, numpy.generic):
        if dtype.char in "gGV" or dtype.kind in "mM":  # Python has nothing as exact
            return _tagged("numpy-scalar", numpy.asarray(value))
        return _encode(value.item())
    if dtype.hasobject:
        return _tagged("object-array", [*value.shape], numpy.asarray(value).ravel().tolist())
    description = import_module("numpy.lib.format").dtype_to_descr(dtype)
    return _tagged("ndarray", description, [*value.shape], value.tobytes())


def _encode_pandas(value: Any) -> Any:
    pandas = sys.modules["pandas"]
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, pandas.DataFrame):
        columns = [_column(value.iloc[:, at]) for at in range(value.shape[1])]
        return _tagged("dataframe", value.index, value.columns, *columns)
    if isinstance(value, pandas.Series):
        return _tagged("series", value.index, value.name, _column(value))
    if isinstance(value, pandas.RangeIndex):
        return _tagged("range-index", value.start, value.stop, value.step, value.name)
    if isinstance(value, pandas.Index):
        levels = [_column(value.get_level_values(at)) for at in range(value.nlevels)]
        return _tagged("index", [*value.names], *levels)
    if isinstance(value, (pandas.Timestamp, pandas.Timedelta)):
        return _tagged("pandas-scalar", _column(pandas.Series([value])))
    raise _not_data(value)


def _column(values: Any) -> list[Any]:
    """A kind, and what that needs. It holds nothing of one version of pandas."""
    dtype, array = values.dtype, values.array
    if _is_a(dtype, "numpy", "dtype") or dtype.name == "str":
        return ["plain", values.to_numpy()]
    if dtype.name == "category":
        return ["category", array.codes, array.categories, bool(array.ordered)]
    if zone := getattr(dtype, "tz", None):
        name = getattr(zone, "key", None) or getattr(zone, "zone", None)
        if name is None and zone.utcoffset(None) is None:
            raise UnsendableError(f"the time zone {zone} has no name")
        return ["zoned", array.tz_convert(None).to_numpy(), name or zone.utcoffset(None)]
    if re.fullmatch(_NULLABLE, dtype.name):
        return ["nullable", array.to_numpy(object).tolist(), dtype.name]
    raise UnsendableError(f"pandas's type {dtype} is not supported, so use astype() first")


def _decode(node: Any) -> Any:
    if isinstance(node, str) and node.startswith("~"):
        return node[1:] if node[1] in "~^`" else _SCALARS[node[1]](node[2:])
    if isinstance(node, list):
        return [_decode(item) for item in node]
    if not isinstance(node, dict):
        return node
    if len(node) != 1 or not (key := next(iter(node))).startswith(_TAG):
        return {_decode(key): _decode(item) for key, item in node.items()}
    tag, parts = key[len(_TAG) :], _decode(node[key])
    if tag == "'":
        return parts
    if not isinstance(parts, list):
        raise ValueError(f"the tag {tag!r:.40} needs a list")
    return _COLLECTIONS[tag](parts) if tag in _COLLECTIONS else _TAGS[tag](*parts)


def _zone(name: object) -> Any:
    if isinstance(name, str):
        return import_module("zoneinfo").ZoneInfo(name)
    return import_module("datetime").timezone(name)


def _time(kind: str, text: str, zone: str | None = None) -> Any:
    value = getattr(import_module("datetime"), kind).fromisoformat(text)
    if zone is None:
        return value
    return (
        value.astimezone(_zone(zone)) if kind == "datetime" else value.replace(tzinfo=_zone(zone))
    )


def _array(description: object, shape: list[int], data: bytes) -> Any:
    """frombuffer takes no type that holds pointers, and makes nothing larger than its data."""
    dtype = import_module("numpy.lib.format").descr_to_dtype(description)
    return import_module("numpy").frombuffer(bytearray(memoryview(data)), dtype).reshape(shape)


def _object_array(shape: list[int], items: list[Any]) -> Any:
    array = import_module("numpy").empty(len(items), object)
    for at, item in enumerate(items):
        array[at] = item
    return array.reshape(shape)


def _pandas_array(kind: str, values: Any, *details: Any) -> Any:
    pandas = import_module("pandas")
    if not (isinstance(values, list) or _is_a(values, "numpy", "ndarray")):
        raise ValueError("a column needs an array")  # pandas would repeat a scalar for any length
    if kind == "category":
        return pandas.Categorical.from_codes(values, _sized(details[0]), details[1])
    if kind == "zoned":
        return pandas.DatetimeIndex(values).tz_localize("UTC").tz_convert(_zone(details[0])).array
    if kind == "nullable" and re.fullmatch(_NULLABLE, details[0]):
        return pandas.array(values, dtype=details[0])
    return values


def _sized(index: Any, most: int = 1 << 24) -> Any:
    """A range takes a few bytes to send, and any amount of memory once it is used."""
    if not _is_a(index, "pandas", "Index") or len(index) > most:
        raise ValueError("an index is missing, or too long")
    return index


def _index(names: list[Any], *levels: list[Any]) -> Any:
    pandas, arrays = import_module("pandas"), [_pandas_array(*level) for level in levels]
    if len(arrays) == 1:
        return pandas.Index(arrays[0], name=names[0], tupleize_cols=False)
    return pandas.MultiIndex.from_arrays(arrays, names=names)


def _frame(index: Any, labels: Any, *columns: list[Any]) -> Any:
    data = {at: _pandas_array(*column) for at, column in enumerate(columns)}
    frame = import_module("pandas").DataFrame(data, index=index)
    frame.columns = _sized(labels)
    return frame


_SCALARS: dict[str, Callable[[str], Any]] = {
    "b": binascii.a2b_base64,
    "i": int,
    "n": int,
    "z": float,
    "f": lambda text: import_module("decimal").Decimal(text),
    "u": lambda text: import_module("uuid").UUID(text),
}
_TAGS: dict[str, Callable[..., Any]] = {
    "cmap": lambda *parts: {parts[at]: parts[at + 1] for at in range(0, len(parts), 2)},
    "complex": complex,
    "date": lambda text: _time("date", text),
    "time": lambda *parts: _time("time", *parts),
    "datetime": lambda *parts: _time("datetime", *parts),
    "timedelta": lambda *parts: import_module("datetime").timedelta(*parts),
    "ndarray": _array,
    "object-array": _object_array,
    "numpy-scalar": lambda array: array[()],
    "range-index": lambda *parts: import_module("pandas").RangeIndex(*parts[:3], name=parts[3]),
    "index": _index,
    "series": lambda index, name, column: import_module("pandas").Series(
        _pandas_array(*column), index, name=name
    ),
    "dataframe": _frame,
    "pandas-scalar": lambda column: import_module("pandas").Series(_pandas_array(*column)).iloc[0],
}
