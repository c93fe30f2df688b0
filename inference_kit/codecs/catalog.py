"""Selects the decoder for a Content-Type header, and the encoders for an Accept header."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

from inference_kit.codecs import image, media, multipart, npy, npz, parquet, tfrecord, wrappers
from inference_kit.codecs.json import documents, lines
from inference_kit.codecs.table import reading as table_reading
from inference_kit.codecs.table import writing as table_writing
from inference_kit.errors import BadRequest, NotAcceptable, UnsupportedMediaType, format_value
from inference_kit.options import Options
from inference_kit.runtime import budget, settings
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.naming import get_single_input_name
from inference_kit.tensors.payload import LineStatus, Payload, ResponseLayout, Source
from inference_kit.tensors.signature import Signature

type Outputs = Mapping[str, Array]

DECODERS: dict[str, Callable[[bytes, media.MediaType, Options], Source]] = {
    media.JSON: lines.decode_json,
    media.JSON_LINES: lines.decode_json,
    media.NPY: npy.decode_npy,
    media.NPZ: npz.decode_npz,
    media.CSV: table_reading.decode_csv,
    media.TSV: table_reading.decode_csv,
    media.PARQUET: parquet.decode_parquet,
    media.IMAGE: image.decode_file,
    media.MULTIPART: multipart.decode_form,
    media.TFRECORD: tfrecord.decode_tfrecord,
    media.TFEXAMPLE: tfrecord.decode_example,
    media.BINARY: image.decode_file,  # bytes of no known format can feed a string input
}
_LINE_TYPES = {media.CSV, media.TSV, media.JSON_LINES}
_TEXT_TYPES = {media.JSON, *_LINE_TYPES}
_BINARY_TYPES = DECODERS.keys() - _TEXT_TYPES - {media.TFEXAMPLE}
_JSON_REQUEST = re.compile(rb'\s*\{\s*"(instances|inputs|examples|signature_name)"\s*:')


@dataclass(frozen=True)
class Encoder:
    encode: Callable[[Outputs, ResponseLayout], bytes]
    # Only for the formats that have a line per record.
    encode_status_line: Callable[[LineStatus, Outputs], bytes] | None = None
    add_passthrough: Callable[[bytes, Mapping[str, str]], bytes] | None = None
    # Raises NotAcceptable for the output names, before the model is called.
    validate_names: Callable[[list[str]], None] | None = None


ENCODERS = {
    media.JSON: Encoder(documents.encode_json),
    media.NPZ: Encoder(npz.encode_npz),
    media.NPY: Encoder(npy.encode_npy, validate_names=npy.validate_output_names),
    media.JSON_LINES: Encoder(
        lines.encode_json_lines, lines.encode_status_line, lines.add_passthrough_fields
    ),
    media.CSV: Encoder(
        table_writing.encode_csv,
        table_writing.encode_status_line,
        table_writing.add_passthrough_cells,
    ),
    media.PNG: Encoder(image.encode_png, validate_names=image.validate_output_names),
    media.PARQUET: Encoder(parquet.encode_parquet, validate_names=parquet.validate_output_names),
}
_RESPONSE_TYPES = tuple(ENCODERS)


@lru_cache(maxsize=256)
def get_decoder(content_type: str) -> Callable[[bytes, Options], Source]:
    declared = media.parse_media_type(content_type)
    name = media.IMAGE if declared.name.startswith("image/") else declared.name
    return partial(_unwrap_body, name, declared)


def _unwrap_body(name: str, declared: media.MediaType, body: bytes, options: Options) -> Source:
    if name in _BINARY_TYPES:
        body = wrappers.remove_base64(body, declared)
    if body.startswith(wrappers.GZIP_MAGIC):
        inner_type = _detect_media_type(wrappers.decompress_gzip_prefix(body))
        # Undeclared gzip of unknown content stays compressed: the graph may decompress it.
        if name != media.BINARY or inner_type != media.BINARY:
            budget.mark_request_large()
            is_text = inner_type in (media.JSON, media.BINARY)
            body = budget.run_if_large(wrappers.decompress_gzip, body, options, is_text)
            return budget.run_if_large(_decode_body, name, declared, body, options)
    return _decode_body(name, declared, body, options)


def _decode_body(name: str, declared: media.MediaType, body: bytes, options: Options) -> Source:
    if name == media.JSON:  # also the container's default for a request with no Content-Type
        name = wrappers.detect_binary_type(body) or name
    elif name in (media.BINARY, media.GZIP):
        name = _detect_media_type(body)
    is_blank = name in _TEXT_TYPES and body.isspace()
    if is_blank and name in _LINE_TYPES:
        is_blank = not settings.is_batch_job()  # a chunk may have only blank lines
    if is_blank or (not body and name != media.TFEXAMPLE):
        raise BadRequest("The request body is empty. Send the model's inputs.")
    if decoder := DECODERS.get(name):
        return decoder(body, declared, options)
    return Source(lambda signature: _decode_as_string(body, declared, signature, options))


def _decode_as_string(
    body: bytes, declared: media.MediaType, signature: Signature, options: Options
) -> Payload:
    """Return a body of a media type with no decoder as one value of a string input or feature."""
    name = get_single_input_name(signature) or ""
    annotation = (options.request_inputs or {}).get(name)
    annotation = annotation[0] if isinstance(annotation, tuple) else annotation
    specs = signature.features.values() or [signature.inputs.get(name)]
    # A signature has no inputs if the script has yet to select its model.
    takes_string = not signature.inputs or any(spec and spec.dtype.is_string for spec in specs)
    # By default, curl declares JSON as a form, and fetch() declares it as text/plain.
    is_mislabeled = declared.name == media.URL_ENCODED and _detect_media_type(body) != media.BINARY
    if not takes_string or is_mislabeled or (annotation is not bytes and _JSON_REQUEST.match(body)):
        raise UnsupportedMediaType(
            f"Content-Type {format_value(declared.name)} is not supported for this body and "
            f"{signature.describe_inputs()}. Send one of {', '.join(DECODERS)} or image/*. "
            "To decode it in inference.py, declare request_inputs={'body': bytes}."
        )
    is_text = annotation is str or (annotation is not bytes and declared.name.startswith("text/"))
    return Payload([media.decode_text(body, declared) if is_text else body])


def _detect_media_type(body: bytes) -> str:
    is_json = body[:64].lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"[")
    return wrappers.detect_binary_type(body) or (media.JSON if is_json else media.BINARY)


def negotiate_response_types(accept: str, names: list[str] | None) -> list[str]:
    """Return the acceptable media types, starting at the best that can hold the outputs `names`."""
    media_types, first_error = media.rank_accepted_types(accept, _RESPONSE_TYPES), None
    for index, media_type in enumerate(media_types):
        try:
            if names is not None and (validate_names := ENCODERS[media_type].validate_names):
                validate_names(names)
            return list(media_types[index:])
        except NotAcceptable as error:
            first_error = first_error or error
    raise first_error or NotAcceptable(
        f"Accept {format_value(accept)} is not supported; expected one of {', '.join(ENCODERS)}."
    )


def has_error_lines(accept: str) -> bool:
    """Return whether the preferred response format can hold an error per record."""
    preferred = media.rank_accepted_types(accept, _RESPONSE_TYPES)[:1]
    return any(ENCODERS[name].encode_status_line or name == media.PARQUET for name in preferred)
