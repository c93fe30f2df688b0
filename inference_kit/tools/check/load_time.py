"""Checks that a model loads within the container's timeout."""

import math
from collections.abc import Iterator, Mapping

from packaging.version import Version

from inference_kit.tools.check.finding import Finding
from inference_kit.tools.environment import LOAD_BUDGET_SECONDS
from inference_kit.tools.local import settings
from inference_kit.tools.targets import Target

WAIT_VARIABLE = "SAGEMAKER_TFS_WAIT_TIME_SECONDS"


def compute_load_timeout(target: Target, env: Mapping[str, str]) -> float:
    """Return the seconds that the container waits, which are fewer than WAIT_VARIABLE.

    tfs_utils.retry_from_timeout converts the variable to a retry count, and urllib3 sleeps 0.2 s,
    0.4 s and so on between retries, up to 120 s.
    """
    if Version(target.version) >= Version("2.20"):
        retry_count = math.floor(math.log2(10 * settings.parse_integer(env, WAIT_VARIABLE, 60) + 1))
    else:
        default = 55 // settings.parse_integer(env, "SAGEMAKER_TFS_INSTANCE_COUNT", 1, minimum=1)
        retry_count = (
            math.ceil(math.log2(10 * settings.parse_integer(env, WAIT_VARIABLE, default) + 8)) - 2
        )
    return float(sum(min(0.1 * 2**retry, 120) for retry in range(1, retry_count)))


def check_load_time(seconds: float, target: Target, env: Mapping[str, str]) -> Iterator[Finding]:
    """Compare a load time with the timeout that `env` gives without `deploy`'s defaults."""
    timeout = compute_load_timeout(target, env)
    if seconds > timeout / 2:  # an instance may be slower than this machine
        yield Finding(
            "slow-load",
            f"The model loaded in {seconds:.1f} s; the container's timeout is {timeout:.1f} s.",
            f"Set {WAIT_VARIABLE}={LOAD_BUDGET_SECONDS} on the endpoint (here: --env), as "
            "`inference-kit deploy` does for a single archive; or reduce the model or its warm-up.",
            is_fault=seconds > timeout,
        )
