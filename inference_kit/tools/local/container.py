"""The emulator image's `serve`: python -m inference_kit.tools.local.container IMAGE_PYTHON"""

import os
import signal
import sys
from pathlib import Path

from inference_kit.tools.local import settings
from inference_kit.tools.local.endpoint import run_endpoint

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with run_endpoint(
        Path(
            "/opt/ml"
            if settings.parse_boolean(os.environ, "SAGEMAKER_MULTI_MODEL")
            else "/opt/ml/model"
        ),
        settings.parse_integer(os.environ, "SAGEMAKER_BIND_TO_PORT", 8080),
        python=sys.argv[1],
        stream_logs=True,
        address="0.0.0.0",  # the container's own interfaces; `docker run` publishes the port
    ):
        signal.pause()
