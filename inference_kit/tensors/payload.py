"""The values that decoders produce, and the layout that encoders need."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal

import numpy as np

from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.signature import Shape, Signature


class RequestLayout(Enum):
    """The layout of a request's values."""

    ARRAYS = auto()  # binary formats, and values that a script returned
    COLUMNS = auto()  # JSON's "inputs"
    ROWS = auto()  # JSON's "instances"
    EXAMPLES = auto()  # JSON's "examples"
    RECORDS = auto()  # one record per line: the first axis is always the batch axis
    INSTANCE = auto()  # bare JSON, which the default handler treats as one instance


ROW_LAYOUTS = (RequestLayout.ROWS, RequestLayout.RECORDS, RequestLayout.EXAMPLES)


@dataclass(frozen=True, slots=True)
class LineStatus:
    """A response line that is not a prediction."""

    line_type: Literal["header", "blank", "error"]
    text: str = ""


@dataclass(frozen=True, slots=True)
class Payload:
    """A request's values, before conversion to a signature."""

    values: Any  # an array or nested lists; a dict of those by name; or a list with a dict per row
    layout: RequestLayout = RequestLayout.ARRAYS
    shared_features: Mapping[str, Any] | None = None  # JSON's "context"
    # Per response line: None for the next row of `values`. May be omitted if all lines are rows.
    line_statuses: Sequence[LineStatus | None] | None = None
    passthrough_columns: Mapping[str, Any] | None = (
        None  # the `keep` columns as text, one entry per response line
    )
    parameters: Any = None  # the JSON body's "parameters" object, plus its "prompt_name"

    @property
    def record_count(self) -> int | None:
        """The number of records, or None if the layout has no records."""
        if self.layout not in ROW_LAYOUTS:
            return None
        column = self.values
        if type(column) is list:
            return len(column)
        if isinstance(column, Mapping):
            column = next(iter(column.values()), ())
        return len(column) if getattr(column, "ndim", 1) else None

    def take_rows(
        self, indices: Array, row_count: int | None = None, shared_names: Collection[str] = ()
    ) -> "Payload":
        """Return the records at `indices`. `row_count` is required if `record_count` is None."""
        values = select_rows(
            self.values, indices, row_count or self.record_count or 0, shared_names
        )
        form = RequestLayout.RECORDS if self.layout is RequestLayout.ROWS else self.layout
        return Payload(values, form, self.shared_features)


@dataclass(frozen=True, slots=True)
class Source:
    """A request body, decoded as far as possible without the model's signature."""

    read_payload: Callable[[Signature], Payload]
    signature_name: str | None = None


@dataclass(frozen=True, slots=True)
class ResponseLayout:
    """The JSON layout of the response, and the input reshapes to invert on the outputs."""

    json_layout: str = "rows"  # or "columns", "classify", "regress"
    row_count: int | None = None  # the number of rows that the response must have
    squeeze_last_axis: bool = False  # the input was reshaped from [n] to [n, 1]
    unbatched_shape: Shape | None = None  # the shape of a single instance that has no batch axis


def make_source(payload: Payload, signature_name: str | None = None) -> Source:
    return Source(lambda signature: payload, signature_name)


def select_rows(
    value: Any, indices: Array, row_count: int, shared_names: Collection[str] = ()
) -> Any:
    """Index a sequence of `row_count` rows, or each one in a dict except under `shared_names`."""
    if isinstance(value, Mapping):
        return {
            name: item if name in shared_names else select_rows(item, indices, row_count)
            for name, item in value.items()
        }
    if isinstance(value, np.ndarray) and value.shape[:1] == (row_count,):
        return value[indices]
    if isinstance(value, list | tuple) and len(value) == row_count:
        return list(map(value.__getitem__, indices.tolist()))
    return value
