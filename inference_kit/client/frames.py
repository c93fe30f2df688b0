"""Converts a pandas or Polars DataFrame, or a record array, to CSV or JSON records."""

import csv
import io
from decimal import Decimal
from typing import Any

import numpy as np

from inference_kit.codecs import cell_text, media
from inference_kit.errors import BadRequest, format_value

type Columns = list[tuple[str, list[Any]]]  # None is a missing value

# Every parameter is explicit, because the endpoint's options may describe another CSV dialect.
CSV_CONTENT_TYPE = f'{media.CSV}; header=present; separator=","; decimal="."'
_NESTED_TYPES = (list, tuple, dict, bytes, np.ndarray)


def extract_columns(data: Any) -> Columns | None:
    """Return the columns of a table without the pandas index, or None if `data` is no table."""
    if isinstance(data, np.ndarray):
        arrays = {name: data[name] for name in data.dtype.names or ()}
        has_tensors = any(array.ndim > 1 or array.dtype.kind in "SVc" for array in arrays.values())
        if not arrays or data.ndim != 1 or (has_tensors and not data.dtype.hasobject):
            return None
        return [(name, _read_field(array, data.dtype.hasobject)) for name, array in arrays.items()]
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return [(str(name), _read_pandas_column(column)) for name, column in data.items()]
    if hasattr(data, "get_columns"):
        return [(column.name, _read_polars_column(column)) for column in data.get_columns()]
    return None


def has_scalar_cells(columns: Columns) -> bool:
    cell_types = {cell_type for _, values in columns for cell_type in map(type, values)}
    return not any(issubclass(cell_type, _NESTED_TYPES) for cell_type in cell_types)


def write_csv(columns: Columns) -> bytes:
    stream = io.StringIO()
    writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(name for name, _ in columns)
    writer.writerows(zip(*(values for _, values in columns), strict=True))
    try:
        return stream.getvalue().encode()
    except UnicodeEncodeError as error:
        context = error.object[max(error.start - 20, 0) : error.end]
        raise BadRequest(
            f"The table cannot be sent: {format_value(context)} ends in a surrogate, which is not "
            "valid UTF-8. Read the source file with its real encoding."
        ) from None


def convert_to_records(columns: Columns) -> list[dict[str, Any]]:
    names = [name for name, _ in columns]
    rows = zip(*(map(_convert_cell_for_json, values) for _, values in columns), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def _convert_cell_for_json(value: Any) -> Any:
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    is_supported = value is None or isinstance(value, (str, int, float, np.generic, *_NESTED_TYPES))
    return value if is_supported else str(value)  # dates, periods and UUIDs, as in CSV


def _needs_formatting(array: Any) -> bool:
    """Return whether `array.tolist()` would give other text than DataFrame.to_csv."""
    return array.dtype.kind in "mM" or array.dtype in (np.float16, np.float32)


def _format_cells(array: Any) -> list[Any]:
    # str() of a numpy float has the shortest digits for its own dtype.
    return list(array) if array.dtype.kind == "f" else cell_text.format_column(array)


def _read_pandas_column(column: Any) -> list[Any]:
    if getattr(column.dtype, "tz", None):  # numpy has no dtype with a time zone
        values = column.astype(str).tolist()
    else:
        array = column.to_numpy()
        values = _format_cells(array) if _needs_formatting(array) else column.tolist()
    return _mask_missing_values(values, column.isna())


def _read_polars_column(column: Any) -> list[Any]:
    dtype_name = str(column.dtype.base_type())
    has_time_zone = getattr(column.dtype, "time_zone", None)  # to_numpy() would drop it
    if dtype_name in ("Float16", "Float32", "Datetime", "Duration") and not has_time_zone:
        return _mask_missing_values(_format_cells(column.to_numpy()), column.is_null())
    return list(column.to_list())


def _read_field(array: Any, is_nan_missing: bool) -> list[Any]:
    values = (
        _format_cells(array) if _needs_formatting(array) and array.ndim == 1 else array.tolist()
    )
    if not is_nan_missing:
        return list(values)
    # pandas is not imported here, so pandas.NA and pandas.NaT are matched by type name.
    is_missing = [
        type(value).__name__ in ("NAType", "NaTType")
        or (isinstance(value, float | np.floating) and value != value)
        for value in values
    ]
    return _mask_missing_values(values, is_missing)


def _mask_missing_values(values: list[Any], is_missing: Any) -> list[Any]:
    for index in np.flatnonzero(is_missing).tolist():
        values[index] = None
    return values
