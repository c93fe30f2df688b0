"""Formats typed columns as `DataFrame.to_csv` does, for the Parquet decoder and the client."""

import numpy as np

from inference_kit.tensors.dtypes import Array


def format_column(array: Array) -> list[str | None]:
    """Return the text of each value of a 1-D array, with None for NaN and NaT."""
    if array.dtype.kind not in "mM":
        texts = array.astype(str).tolist()
    elif array.dtype.kind == "m":
        texts = _format_durations(array.astype("m8[ns]"))
    else:
        # One precision for the entire column: the coarsest that loses nothing.
        present = array[array == array]
        units = (u for u in ("D", "s", "ms", "us") if (present.astype(f"M8[{u}]") == present).all())
        timestamps = array.astype(f"M8[{next(units, 'ns')}]").astype(str).tolist()
        texts = [text.replace("T", " ") for text in timestamps]
    return [text if valid else None for text, valid in zip(texts, array == array, strict=True)]


def _format_durations(array: Array) -> list[str]:
    days, nanoseconds = np.divmod(array.view(np.int64), 86_400 * 10**9)
    if not nanoseconds[array == array].any():
        return [f"{count} days" for count in days.tolist()]
    remainders = nanoseconds[array == array] % 10**9
    unit = "ns" if (remainders % 1000).any() else "us" if remainders.any() else "s"
    times = nanoseconds.astype("M8[ns]").astype(f"M8[{unit}]").astype(str).tolist()
    pairs = zip(days.tolist(), times, strict=True)
    return [f"{count} days {'+' * (count < 0)}{time.partition('T')[2]}" for count, time in pairs]
