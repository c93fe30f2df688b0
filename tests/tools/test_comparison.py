import subprocess
import sys

import numpy as np
import pytest

from inference_kit.tools.comparison import compare_outputs

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([0.10001, 0.9, -1.0000001e9], [0.1, 0.9, -1e9]),
        ([1e-7, 1.00001e-6], [1.00001e-7, 1e-6]),
        ([2e-4, 255.0], [0.0, 255.01]),
        ([NAN, INF, -INF], [NAN, INF, -INF]),
        ([1, 2], [1.0, 2.0]),
        (np.float16([1.005]), np.float16([1])),
        ([1 + 1j], [1.00001 + 1j]),
        (np.array([b"caf\xc3\xa9"], object), ["café"]),
        (np.zeros((0, 2)), np.zeros((0, 2))),
    ],
)
def test_outputs_within_tolerance_match(actual, expected):
    assert compare_outputs(actual, expected) is None


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([15000, -15000, -1e9], [0.1, 0.9, -1e9]),
        ([0.11, -1e9, -1e9, -1e9], [0.1, -1e9, -1e9, -1e9]),
        ([0.102, np.finfo("f4").min], [0.1, np.finfo("f4").min]),
        ([1e6, 0.02], [1e6, 0.01]),
        ([2e-7, 1e-6], [1e-7, 1e-6]),
        ([NAN], [1.0]),
        ([1.0], [NAN]),
        ([INF], [-INF]),
        ([1e300], [INF]),
        ([2**53 + 1], [2**53]),
        ([100_001], [100_000]),
        ([True], [False]),
        (b"a\0", b"a"),
        (["1"], [1]),
    ],
)
def test_any_element_outside_tolerance_is_a_mismatch(actual, expected):
    assert "differs in" in compare_outputs(actual, expected)


def test_explicit_tolerances_apply_to_each_element():
    assert compare_outputs([0.015, 109.0], [0.01, 100.0], rtol=0.1, atol=0.01) is None
    assert compare_outputs([0.03, 100.0], [0.01, 100.0], rtol=0.1, atol=0.01)
    assert compare_outputs([1.0000001], [1.0], rtol=0, atol=0)


def test_mismatch_names_the_output_index_and_values():
    expected = {"large": [1e9], "small": np.float32([[0.1, 0.2]])}
    assert compare_outputs({"large": [1e9], "small": [[0.1, 0.3]]}, expected) == (
        "output 'small' differs in 1 of 2 values; at index [0, 1] it is 0.3, expected 0.2"
    )
    assert compare_outputs({"a": 1}, {"b": 1}) == "the output names are ['a'], expected ['b']"
    assert compare_outputs([[1]], [1]) == "the output has shape [1, 1], expected [1]"


def test_module_imports_no_third_party_package_except_numpy():
    program = (
        "import sys; sys.modules['falcon'] = None; "  # errors.py uses it only if it is installed
        "import numpy; before = set(sys.modules); import inference_kit.tools.comparison; "
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert set(imported) - sys.stdlib_module_names == {"inference_kit"}
