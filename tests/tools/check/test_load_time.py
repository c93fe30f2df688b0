import pytest

from inference_kit.tools.check.load_time import WAIT_VARIABLE, check_load_time, compute_load_timeout
from inference_kit.tools.targets import get_target

LONG_WAIT = {WAIT_VARIABLE: "600"}


@pytest.mark.parametrize(
    ("version", "env", "seconds"),
    [
        ("2.21", {}, 51),
        ("2.20", {}, 51),
        ("2.19", {}, 25),
        ("2.20", LONG_WAIT, 325),
        ("2.19", LONG_WAIT, 205),
    ],
)
def test_load_timeout_follows_the_containers_backoff(version, env, seconds):
    assert round(compute_load_timeout(get_target(version), env)) == seconds


@pytest.mark.parametrize(
    ("seconds", "env", "expected"),
    [
        (10, {}, []),
        (40, {}, [False]),
        (60, {}, [True]),
        (60, LONG_WAIT, []),
        (400, LONG_WAIT, [True]),
    ],
)
def test_slow_load_is_a_warning_then_a_fault(seconds, env, expected):
    assert [finding.is_fault for finding in check_load_time(seconds, get_target(), env)] == expected
