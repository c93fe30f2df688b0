"""JSON and JSON lines."""

from inference_kit.codecs.json.documents import encode_json_request, parse_json_response

__all__ = ["encode_json_request", "parse_json_response"]
