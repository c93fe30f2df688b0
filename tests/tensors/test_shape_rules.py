import numpy as np
import pytest

from inference_kit.tensors import shapes
from inference_kit.tensors.payload import RequestLayout


@pytest.mark.parametrize(
    ("rule", "form", "shape", "declared", "expected_shape", "flat", "unwrapped"),
    [
        (shapes.wrap_single_instance, RequestLayout.INSTANCE, (2,), (-1, 2), (1, 2), False, None),
        (shapes.keep_declared_shape, RequestLayout.ROWS, (3, 2), (-1, 2), (3, 2), False, None),
        (shapes.keep_declared_shape, RequestLayout.INSTANCE, (3,), (-1,), (3,), False, (3,)),
        (shapes.add_column_axis, RequestLayout.ROWS, (3,), (-1, 1), (3, 1), True, None),
        (shapes.add_column_axis, RequestLayout.ARRAYS, (3,), (-1, 1), (3, 1), False, None),
        (shapes.add_column_axis, RequestLayout.RECORDS, (3,), (-1, -1), (3, 1), True, None),
        (shapes.keep_vector_length, RequestLayout.ROWS, (3,), (1,), (3,), False, None),
        (shapes.add_batch_axis, RequestLayout.ARRAYS, (2,), (-1, 2), (1, 2), False, None),
        (shapes.drop_batch_axis, RequestLayout.ROWS, (1, 2), (2,), (2,), False, (2,)),
        (shapes.drop_batch_axis, RequestLayout.RECORDS, (3,), (), (), False, None),
    ],
)
def test_first_matching_rule_is_applied(
    rule, form, shape, declared, expected_shape, flat, unwrapped
):
    array = np.zeros(shape)
    assert next(candidate for candidate in shapes.RULES if candidate(array, declared, form)) is rule
    shaped = shapes.reshape_to_declared(array, declared, form)
    assert (shaped.array.shape, shaped.squeeze_last_axis, shaped.unbatched_shape) == (
        expected_shape,
        flat,
        unwrapped,
    )


@pytest.mark.parametrize(
    ("form", "shape", "declared"),
    [
        (RequestLayout.RECORDS, (2,), (-1, 2)),
        (RequestLayout.ARRAYS, (3,), (1,)),
        (RequestLayout.ROWS, (2, 3), (-1, 2)),
    ],
)
def test_reshape_returns_none_without_matching_rule(form, shape, declared):
    assert shapes.reshape_to_declared(np.zeros(shape), declared, form) is None
