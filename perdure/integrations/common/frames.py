"""The data frames and arrays that tools keep in `ctx.deps`. It imports no library by itself."""

import sys
from array import array
from collections.abc import Callable
from typing import Any

from perdure_actors.public import Unstorable


def _is(value: Any, module: str, name: str) -> bool:
    return type(value) is getattr(sys.modules.get(module), name, None)


def is_frame(value: Any) -> bool:
    return _is(value, "pandas", "DataFrame")


def is_table(value: Any) -> bool:
    """Whether it is data that a tool may change in place, though its class is a library's."""
    is_array = type(value) in (bytearray, array) or _is(value, "numpy", "ndarray")
    return is_array or is_frame(value) or _is(value, "pandas", "Series")


def watched(value: Any) -> tuple[Any, Callable[[], bool]]:
    if type(value) in (bytearray, array):
        part = value[:]
        return part, lambda: bytes(part) != bytes(value)
    own = value.copy()
    if hasattr(value, "equals"):
        return own, lambda: not own.equals(value)
    return own, lambda: own.shape != value.shape or own.tobytes() != value.tobytes()


def dump(frame: Any) -> Any:
    """Refuses a frame that would not come back as it is."""
    try:
        columns = [_dump_column(frame.iloc[:, at]) for at in range(frame.shape[1])]
        parts = [columns, _dump_index(frame.index), _dump_index(frame.columns), frame.attrs]
        testing = sys.modules["pandas"].testing
        testing.assert_frame_equal(load(parts), frame, check_exact=True, check_freq=False)
    except Exception as error:
        raise Unstorable(
            "This data frame would not come back as it is. Give it plainer types."
        ) from error
    return parts


def load(parts: Any) -> Any:
    pandas: Any = __import__("pandas")
    columns, index, names, attrs = parts
    index = _load_index(pandas, index)
    data = {at: _load_column(pandas, column) for at, column in enumerate(columns)}
    frame = pandas.DataFrame(data, index=pandas.RangeIndex(len(index)))
    frame.index, frame.columns, frame.attrs = index, _load_index(pandas, names), attrs
    return frame


def _dump_column(column: Any) -> Any:
    kind = column.dtype
    if isinstance(kind, sys.modules["numpy"].dtype):
        return [str(kind), column.tolist() if kind.hasobject else column.to_numpy().tobytes()]
    if kind.name == "category":
        return [kind.name, column.array.codes.tolist(), _dump_index(kind.categories), kind.ordered]
    items = column.astype(str) if kind.kind == "M" else column
    pairs = zip(items.tolist(), column.isna().tolist(), strict=True)
    return [str(kind), [None if is_missing else item for item, is_missing in pairs]]


def _load_column(pandas: Any, parts: Any) -> Any:
    kind, items, *rest = parts
    if rest:
        items = pandas.Categorical.from_codes(items, _load_index(pandas, rest[0]), rest[1])
    elif isinstance(items, bytes):
        items = sys.modules["numpy"].frombuffer(items, kind).copy()
    return pandas.Series(items, dtype=None if rest else kind)


def _dump_index(index: Any) -> Any:
    if _is(index, "pandas", "RangeIndex"):
        return [list(index.names), (index.start, index.stop, index.step)]
    levels = [_dump_column(index.get_level_values(at)) for at in range(index.nlevels)]
    return [list(index.names), levels]


def _load_index(pandas: Any, parts: Any) -> Any:
    names, levels = parts
    if isinstance(levels[0], int):
        return pandas.RangeIndex(*levels, name=names[0])
    columns = [_load_column(pandas, level) for level in levels]
    if len(columns) > 1:
        return pandas.MultiIndex.from_arrays(columns, names=names)
    return pandas.Index(columns[0], dtype=columns[0].dtype, name=names[0])
