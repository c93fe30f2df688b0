"""Decoding and encoding as scripts usually do it, with numpy, Pillow and the standard library."""
# ruff: noqa: E402

import os
import sys

sys.path_importer_cache.clear()  # these scripts install TensorFlow, which `serve` hides
sys.path += filter(None, [os.environ.get("PEER_PACKAGES")])

import base64
import io
import json
import struct

import google_crc32c
import numpy as np
from PIL import Image

# A script is written for one model, so it knows these.
INPUTS = {
    "classifier": {"image": "float32"},
    "dense": {"features": "float32"},
    "detector_f32": {"image": "float32"},
    "distilbert": {"input_ids": "int32", "attention_mask": "int32"},
    "distilbert_sst2": {"input_ids": "int32", "attention_mask": "int32"},
    "echo_halves": {"x": "float16"},
    "echo_ids": {"x": "int64"},
    "echo_pixels": {"x": "uint8"},
    "echo_text": {"x": "string"},
    "encoder": dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], "int32"),
    "four_inputs": {"time": "float32", "os": "int32", "browser": "int32", "actions": "int32"},
    "minilm": dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], "int32"),
    "mobilenet": {"image": "float32"},
    "parse_examples": {"examples": "string"},
    "resnet50": {"image": "float32"},
    "segmenter": {"image": "uint8"},
    "small_dense": {"features": "float32"},
    "tabular": {"features": "float32"},
}


def decode_request(data, context):
    """Arrays or lists, by input name."""
    body, content_type = data.read(), context.request_content_type
    names = list(INPUTS[context.model_name])
    if content_type == "application/x-npz":
        return dict(np.load(io.BytesIO(body)))
    if content_type == "application/x-npy":
        values = np.load(io.BytesIO(body))
    elif content_type == "application/x-image":
        values = _decode_image(body)[None]
    elif content_type == "text/csv":
        values = np.loadtxt(io.BytesIO(body), np.float32, delimiter=",", ndmin=2)
    elif content_type == "application/jsonlines":
        values = [json.loads(line) for line in body.splitlines()]
    elif content_type == "application/x-tfrecord":
        values = list(_iter_tfrecords(body))
    else:
        values = json.loads(body)["instances"]
        if len(names) > 1:
            return {name: [row[name] for row in values] for name in names}
        if names == ["examples"]:
            values = [_serialize_example(row) for row in values]
        elif isinstance(values[0], dict):
            values = np.stack([_decode_image(base64.b64decode(row["b64"])) for row in values])
    return {names[0]: values}


def encode_response(outputs, context):
    """`outputs` has arrays or lists."""
    if context.accept_header == "application/x-npz":
        stream = io.BytesIO()
        np.savez(stream, **outputs)
        return stream.getvalue(), context.accept_header
    columns = {name: _to_list(values) for name, values in outputs.items()}
    if len(columns) == 1:
        (rows,) = columns.values()
    else:
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if context.accept_header == "application/jsonlines":
        return "\n".join(json.dumps({"predictions": [row]}) for row in rows), context.accept_header
    return json.dumps({"predictions": rows}), "application/json"


def _to_list(values):
    if not isinstance(values, np.ndarray):
        return values
    return [text.decode() for text in values] if values.dtype == object else values.tolist()


def _decode_image(file):
    image = Image.open(io.BytesIO(file)).convert("RGB").resize((224, 224), Image.BILINEAR)
    return np.asarray(image, np.float32) / 255


def _iter_tfrecords(body):
    offset = 0
    while offset < len(body):
        (length,) = struct.unpack_from("<Q", body, offset)
        record = body[offset + 12 : offset + 12 + length]
        crc = google_crc32c.value(record)
        (stored,) = struct.unpack_from("<I", body, offset + 12 + length)
        if stored != ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF:
            raise ValueError("invalid record checksum")
        yield record
        offset += length + 16


def _serialize_example(row):
    from tensorflow.core.example.example_pb2 import Example

    example = Example()
    features = example.features.feature
    features["x"].float_list.value.extend(row["x"])
    features["count"].int64_list.value.append(row["count"])
    features["tag"].bytes_list.value.append(row["tag"].encode())
    return example.SerializeToString()
