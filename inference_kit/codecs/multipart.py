"""multipart/form-data. Each part feeds the input of its name, and repeated names form a batch."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from inference_kit.codecs import media, npy
from inference_kit.codecs.json.reading import MIN_SIMDJSON_BYTES, parse_json
from inference_kit.errors import BadRequest, TooLarge, format_value
from inference_kit.options import Options
from inference_kit.runtime import budget
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors.naming import get_single_input_name
from inference_kit.tensors.payload import Payload, Source
from inference_kit.tensors.signature import Signature

_MAX_PARTS, _MAX_HEADER_BYTES = 10_000, 8192
_HEADER = re.compile(r"^(content-disposition|content-type):(.*)$", re.IGNORECASE | re.MULTILINE)
_ESCAPES = {'"': "%22", "\r": "%0D", "\n": "%0A"}  # as browsers escape names


class _Part(NamedTuple):
    name: str
    content_type: media.MediaType
    is_file: bool
    content: bytes


def decode_form(body: bytes, content_type: media.MediaType, options: Options) -> Source:
    budget.reserve_memory(len(body), "The form's parts")
    try:
        parts = list(_parse_parts(body, content_type.parameters.get("boundary", "")))
    except ValueError as error:
        raise BadRequest(f"The body is not valid {media.MULTIPART}: {error}.") from None

    def make_payload(signature: Signature) -> Payload:
        # A form names its upload "file" or "image", whatever the model's input is named.
        upload_name = get_single_input_name(signature)
        if len({p.name for p in parts if p.is_file}) != 1 or upload_name in {p.name for p in parts}:
            upload_name = None
        lists: dict[str, list[Any]] = {}
        for part in parts:
            check_deadline()
            is_renamed = part.is_file and part.name not in signature.inputs
            name = upload_name if upload_name and is_renamed else part.name
            is_text = name not in signature.inputs or signature.inputs[name].dtype.is_string
            lists.setdefault(name, []).append(_decode_part(part, is_text, options))
        values: dict[str, Any] = dict(lists)
        for name, (value, *others) in lists.items():
            is_scalar = name in signature.inputs and signature.inputs[name].shape == ()
            if not others and (is_scalar or not isinstance(value, bytes)):
                values[name] = value
        return Payload(values)

    return Source(make_payload)


def _parse_parts(body: bytes, boundary: str) -> Iterator[_Part]:
    delimiter = b"\r\n--" + boundary.encode()
    if not boundary or (offset := body.find(delimiter[2:])) < 0:
        raise ValueError(f"it lacks the Content-Type's boundary, {format_value(boundary)}")
    offset += len(delimiter) - 2
    for _ in range(_MAX_PARTS + 1):
        if body.startswith(b"--", offset):
            return
        end = body.find(delimiter, offset)
        start = body.find(b"\r\n\r\n", offset, min(end + 2, offset + _MAX_HEADER_BYTES))
        if end < 0 or start < 0:
            raise ValueError("a part is truncated")
        fields = _HEADER.findall(body[offset:start].decode(errors="backslashreplace"))
        headers = {key.lower(): media.parse_media_type(value) for key, value in fields}
        disposition = headers.get("content-disposition", media.parse_media_type("")).parameters
        if "name" not in disposition:
            raise ValueError("a part has no name")
        name = disposition["name"].removesuffix("[]")
        for character, escape in _ESCAPES.items():
            name = name.replace(escape, character)
        content_type = headers.get("content-type", media.parse_media_type("text/plain"))
        is_file = "filename" in disposition or content_type.name not in ("text/plain", media.JSON)
        yield _Part(name, content_type, is_file, body[start + 4 : end])
        offset = end + len(delimiter)
    raise TooLarge(f"The form has more than {_MAX_PARTS:,} parts. Send fewer per request.")


def _decode_part(part: _Part, is_text: bool, options: Options) -> Any:
    name, content_type, is_file, content = part
    if media.NPY in (detected_type := media.detect_by_magic_bytes(content), content_type.name):
        return npy.read_array(content, options)
    if content_type.name != media.JSON and (is_file or detected_type or is_text):
        return content if is_file or detected_type else media.decode_text(content, content_type)
    if len(content) < MIN_SIMDJSON_BYTES:  # parse_json reserves only for longer texts
        budget.reserve_memory(30 * len(content), "The form's parts")
    try:
        return parse_json(content, options)
    except ValueError:
        raise BadRequest(
            f"Part {format_value(name)} is {format_value(content)}; expected a number, JSON, an "
            "npy or an image."
        ) from None
