"""The JSON baseline: a typical inference.py, which sends arrays to TF Serving's REST API."""

import io
import json
from typing import Any

import numpy as np


def input_handler(data: Any, context: Any) -> str:
    arrays = np.load(io.BytesIO(data.read()))
    inputs = arrays if isinstance(arrays, np.ndarray) else dict(arrays)
    request = {"inputs": inputs}
    for attribute in (context.custom_attributes or "").split(","):
        if attribute.startswith("tfs-signature="):
            request["signature_name"] = attribute.partition("=")[2]  # type: ignore[assignment]
    return json.dumps(request, default=np.ndarray.tolist)


def output_handler(response: Any, context: Any) -> tuple[bytes, str]:
    return response.content, "application/json"
