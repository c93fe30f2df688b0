"""The usual pair, which the container joins over REST."""

import base64
import json

import numpy as np
import usual

SINGLE_OUTPUTS = {"segmenter": ("mask", "f4"), "echo_ids": ("y", "i8"), "echo_pixels": ("y", "u1")}


def input_handler(data, context):
    if context.request_content_type == "application/json" and context.model_name == "tabular":
        return data.read()
    return json.dumps({"inputs": usual.decode_request(data, context)}, default=_to_json_value)


def output_handler(response, context):
    outputs = response.json()["outputs"] if b'"outputs"' in response.content[:32] else None
    if outputs is None:
        return response.content, "application/json"
    name, dtype = SINGLE_OUTPUTS.get(context.model_name, ("y", "f4"))
    if not isinstance(outputs, dict):
        outputs = {name: outputs}
    if context.accept_header == "application/x-npz":
        outputs = {name: np.array(values, dtype) for name, values in outputs.items()}
    return usual.encode_response(outputs, context)


def _to_json_value(value):
    return {"b64": base64.b64encode(value).decode()} if isinstance(value, bytes) else value.tolist()
