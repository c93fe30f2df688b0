"""TF Serving's REST API: predict, classify, regress, status and metadata."""

import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import unquote

from google.protobuf.json_format import MessageToDict
from grpc import StatusCode
from tensorflow_serving.apis.model_pb2 import ModelSpec

from inference_kit.tools.local.embedded import examples, json_requests, json_responses
from inference_kit.tools.local.embedded.grpc_api import build_signature_map
from inference_kit.tools.local.embedded.servables import DEFAULT_SIGNATURE, Servables
from inference_kit.tools.local.embedded.status import StatusError

_MODEL = (
    r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>\d{1,18})|/labels/(?P<label>[^/:]+))?"
)
_PATHS = {
    "POST": re.compile(_MODEL + ":(?P<action>predict|classify|regress)"),
    "GET": re.compile(_MODEL + "(?:/(?P<action>metadata))?"),
}
_HTTP_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


class RestServer(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, servables: Servables, port: int) -> None:
        super().__init__(("127.0.0.1", port), _RequestHandler)
        self.servables = servables


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: RestServer

    def do_POST(self) -> None:
        try:
            status, text = (
                200,
                _route_request(self.server.servables, self.command, self.path, self._read_body()),
            )
        except StatusError as error:
            status = _HTTP_STATUS.get(error.code, 500)
            text = json.dumps({"error": str(error)}, indent=4)
        body = text.encode(errors="surrogateescape")
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def _read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        while self.rfile.readline().strip():  # trailers
            pass
        return b"".join(chunks)

    def log_message(self, format: str, *args: Any) -> None:
        """The real server keeps no access log."""


def _route_request(servables: Servables, http_method: str, path: str, body: bytes) -> str:
    match = _PATHS[http_method].fullmatch(path)
    if match is None:
        raise StatusError(f"Malformed request: {http_method} {path}")
    spec = ModelSpec(name=unquote(match["name"]), version_label=match["label"])
    if match["version"]:
        spec.version.value = int(match["version"])
    if match["action"] is None:
        return json.dumps(_get_model_status(servables, spec), indent=1)
    if match["action"] == "metadata":
        return json.dumps(_get_model_metadata(servables, spec), indent=1)

    request = json_requests.parse_request(body)
    signature_name = request.get("signature_name") or DEFAULT_SIGNATURE
    if match["action"] != "predict":
        request_input = json_requests.parse_examples(request)
        if match["action"] == "classify":
            rows = examples.run_classify(
                servables.find_servable(spec), signature_name, request_input
            )
            return json_responses.format_classifications(rows)
        values = examples.run_regress(servables.find_servable(spec), signature_name, request_input)
        return json_responses.format_regressions(values)
    servable = servables.find_servable(spec)
    if signature_name not in servable.signatures:
        raise StatusError(f'Serving signature name: "{signature_name}" not found in signature def')
    inputs = json_requests.parse_tensors(request, servable.signatures[signature_name].inputs)
    outputs = servable.predict(signature_name, inputs)
    return (
        json_responses.format_rows(outputs)
        if "instances" in request
        else json_responses.format_columns(outputs)
    )


def _get_model_status(servables: Servables, spec: Any) -> dict[str, Any]:
    versions = sorted(servables.get_versions(spec.name), reverse=True)
    if not versions:
        raise StatusError(f"Could not find any versions of model {spec.name}", StatusCode.NOT_FOUND)
    if spec.HasField("version"):
        if spec.version.value not in versions:
            raise StatusError(
                f"Could not find version {spec.version.value} of model {spec.name}",
                StatusCode.NOT_FOUND,
            )
        versions = [spec.version.value]
    available = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    return {
        "model_version_status": [{"version": str(version), **available} for version in versions]
    }


def _get_model_metadata(servables: Servables, spec: Any) -> dict[str, Any]:
    servable = servables.find_servable(spec)
    signatures = MessageToDict(
        build_signature_map(servable),
        always_print_fields_with_no_presence=True,
        preserving_proto_field_name=True,
    )
    return {
        "model_spec": {"name": spec.name, "signature_name": "", "version": str(servable.version)},
        "metadata": {"signature_def": signatures},
    }
