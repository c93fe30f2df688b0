"""`ik.request()`: a script's view of its request."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from inference_kit.errors import BadRequest, UsageError, format_value
from inference_kit.images import Picture
from inference_kit.pipeline.batch import Batch
from inference_kit.pipeline.plan import Plan
from inference_kit.runtime.scope import get_scope
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.payload import LineStatus


class Request:
    """A view of the current batch, plus the values that a script stores for itself.

    Each list, tuple or array in `state` has one entry per row, and loses the entries of dropped
    rows. `shared` holds any other values, and is never modified.
    """

    def __init__(
        self, custom_attributes: str | None, get_stage: Callable[[], tuple[Batch, Plan | None]]
    ) -> None:
        self.state: dict[str, Any] = {}
        self.shared: dict[str, Any] = {}
        self._custom_attributes = custom_attributes or ""
        self._get_stage = get_stage
        self._rejections: dict[int, LineStatus] = {}

    @property
    def inputs(self) -> dict[str, Array]:
        """The arrays that were sent to the model, by input name. Strings are bytes."""
        batch, plan = self._get_stage()
        if batch.model_inputs is None or plan is None:
            raise UsageError("request().inputs is available only after the model was called.")
        return {
            name: array.astype(plan.signature.inputs[name].dtype.numpy)
            for name, array in batch.model_inputs.items()
        }

    @property
    def pictures(self) -> Mapping[str, list[Picture]]:
        """The original size and placement of each image, by input name."""
        return self._get_stage()[0].pictures

    @property
    def parameters(self) -> dict[str, Any]:
        """The values that the request gives for the script's `parameters` option."""
        return dict(self._get_stage()[0].parameters)

    @property
    def attributes(self) -> dict[str, str]:
        """The caller's custom attributes: `a=1,b=2` gives `{"a": "1", "b": "2"}`."""
        pairs = (item.partition("=") for item in self._custom_attributes.split(","))
        return {name.strip(): value.strip() for name, _, value in pairs if name.strip()}

    def reject(self, rows: npt.ArrayLike, reason: str) -> None:
        """Reject `rows`, a boolean mask or indices, before the model is called.

        With error lines, each row gets `reason` as its error. Otherwise the request is a 400.
        """
        indices = np.flatnonzero(rows) if np.asarray(rows).dtype == bool else np.ravel(rows)
        if not indices.size:
            return
        batch, plan = self._get_stage()
        row_count = batch.rows.row_count
        has_error_lines = plan and plan.route.options.error_lines
        if not has_error_lines or row_count is None or batch.model_inputs is not None:
            raise BadRequest(f"Row {indices[0]}: {reason}")
        error = LineStatus("error", reason)
        self._rejections |= dict.fromkeys(np.arange(row_count)[indices].tolist(), error)

    def pop_rejections(self) -> dict[int, LineStatus]:
        """Return and clear the rows that `reject` recorded. Not for scripts."""
        rejections, self._rejections = self._rejections, {}
        return rejections


def request() -> Request:
    """Return the request that the calling hook or script is handling."""
    view: Request | None = get_scope().view
    if view is None:
        raise UsageError(
            "No request is being handled. Call ik.request() in a hook, or between input_handler "
            "and output_handler, and not from a thread that the script started."
        )
    return view


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def validate_state(state: Mapping[str, Any], row_count: int, prefix: str = "state") -> list[str]:
    """Return the keys of the sequences in `state`. Raise unless each has `row_count` entries."""
    keys = []
    for name, value in state.items():
        key = f"{prefix}[{format_value(name)}]"
        if isinstance(value, Mapping):
            keys += validate_state(value, row_count, key)
        elif is_sequence(value):
            if len(value) != row_count or not isinstance(value, list | tuple | np.ndarray):
                raise UsageError(
                    f"request().{key} is a {type(value).__name__} of length {len(value)}; expected "
                    f"a list or numpy array with one entry for each of the {row_count} row(s). "
                    "Store values that are not per row in request().shared."
                )
            keys.append(key)
    return keys
