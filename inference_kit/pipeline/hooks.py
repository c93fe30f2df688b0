"""Calls a script's hooks, and merges what the script returned and stored into the batch."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from inference_kit.errors import HTTPError, InternalError, KitError
from inference_kit.pipeline.batch import Batch, make_alignment_error
from inference_kit.pipeline.plan import Plan
from inference_kit.pipeline.request import Request, is_sequence, validate_state
from inference_kit.pipeline.response import convert_to_outputs
from inference_kit.runtime.log_lines import log
from inference_kit.runtime.scope import get_scope
from inference_kit.tensors.arrays import make_writable
from inference_kit.tensors.ndarrays import Arrays
from inference_kit.tensors.payload import LineStatus, Payload, RequestLayout

Hook = Callable[[Arrays], Any]


@dataclass(frozen=True, eq=False)
class Hooks:
    preprocess: Hook | None
    postprocess: Hook | None
    # For each sequence in `state`, up to two row counts that its length was seen to equal.
    state_lengths: dict[str, set[int]] = field(default_factory=dict)


class HookRunner:
    """Runs the hooks of one request, which share one `Request` view."""

    def __init__(self, hooks: Hooks, custom_attributes: str | None, plan: Plan) -> None:
        self.hooks, self._custom_attributes, self._plan = hooks, custom_attributes, plan
        self._stage: list[tuple[Batch, Plan]] = []
        self._view = Request(custom_attributes, lambda stage=self._stage: stage[0])  # type: ignore[misc]
        self._unverified_row_count: int | None = None

    def run_preprocess(self, batch: Batch) -> Batch:
        if batch.rows.row_count == 0:
            return batch
        values = self._call_hook("preprocess", batch, dict(batch.script_inputs or {}))
        if self._plan.route.options.error_lines and (count := batch.rows.row_count):
            for key in validate_state(self._view.state, count):
                lengths = self.hooks.state_lengths.setdefault(key, set())
                if len(lengths) < 2:
                    lengths.add(count)
                if len(lengths) < 2:
                    self._unverified_row_count = count
        return merge_script_results(batch, values, self._view, self._plan)

    def run_postprocess(self, batch: Batch, outputs: Arrays) -> Arrays:
        if batch.rows.row_count == 0:
            return outputs
        if self._unverified_row_count not in (None, batch.rows.row_count):
            self._verify_state_is_per_row(batch)
        self._view.state.update(batch.state)
        outputs = {name: make_writable(array) for name, array in outputs.items()}
        return convert_to_outputs(self._call_hook("postprocess", batch, outputs))

    def _verify_state_is_per_row(self, batch: Batch) -> None:
        """Call `preprocess` with one row, and raise if a sequence in `state` keeps its length.

        A list of three labels in a request of three rows is otherwise indistinguishable from a
        per-row list, and would lose the entries of the dropped rows.
        """
        others = dict.fromkeys(range(1, batch.rows.row_count or 0), LineStatus("error"))
        single_row = batch.drop_rows(others, self._plan.signature)._replace(model_inputs=None)
        runner = HookRunner(self.hooks, self._custom_attributes, self._plan)
        with suppress(KitError):  # the hook may require more rows
            runner._call_hook("preprocess", single_row, single_row.script_inputs or {})
        for key in validate_state(runner._view.state, 1):
            self.hooks.state_lengths.setdefault(key, set()).add(1)

    def _call_hook(self, name: str, batch: Batch, arrays: Arrays) -> Any:
        scope = get_scope()
        self._stage[:], scope.view = [(batch, self._plan)], self._view
        try:
            result = getattr(self.hooks, name)(arrays)
        except Exception as error:
            if isinstance(error, KitError if HTTPError is Exception else HTTPError):
                raise
            log.exception("%s failed", name)
            raise InternalError(
                f"The script's {name} raised {type(error).__name__}: {str(error)[:200]}. The "
                "traceback is in the endpoint's log."
            ) from None
        finally:
            scope.view = None
            scope.record_stage("hook")
        if result is None:
            raise InternalError(f"The script's {name} returned None. Return its arrays.")
        return result


def merge_script_results(batch: Batch, values: Any, view: Request, plan: Plan) -> Batch:
    """Make `values` the pending model inputs, copy `view.state`, and drop the rejected rows."""
    form = RequestLayout.ARRAYS
    if batch.script_form is not None and values is not batch.decoded:
        # Arrays with the dtypes and shapes that the script received are validated as those were.
        form, row_types = batch.script_form
        named = values if isinstance(values, dict) else dict.fromkeys(row_types, values)
        form = form if get_row_types(named) == row_types else RequestLayout.ARRAYS
    pending = values if values is batch.decoded else Payload(values, form)
    batch = batch._replace(pending=pending, state=dict(view.state))
    if not (rejections := view.pop_rejections()):
        return batch
    count, columns = batch.rows.row_count or 0, [values]
    if isinstance(values, Mapping):
        shared_names = plan.signature.get_fixed_inputs(count)
        columns = [column for name, column in values.items() if name not in shared_names]
    lengths = {len(column) for column in columns if is_sequence(column)}
    if lengths not in ({count}, {count - len(rejections)}, set()):
        raise make_alignment_error(
            next(iter(rejections.values())).text, "the model's inputs do not have one entry per row"
        )
    return batch.drop_rows(rejections, plan.signature)


def get_row_types(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: (array.dtype, array.ndim, array.shape[1:]) if isinstance(array, np.ndarray) else None
        for name, array in arrays.items()
    }
