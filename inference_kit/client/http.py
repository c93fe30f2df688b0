"""The transport for an endpoint URL."""

from collections.abc import Mapping

import urllib3
from urllib3 import exceptions

from inference_kit.client.responses import Response, parse_error_response
from inference_kit.errors import DeadlineExceeded, Unavailable, UsageError, format_value

_HEADERS = {
    "ContentType": "Content-Type",
    "Accept": "Accept",
    "CustomAttributes": "X-Amzn-SageMaker-Custom-Attributes",
    "TargetModel": "X-Amzn-SageMaker-Target-Model",
    "TargetVariant": "X-Amzn-SageMaker-Target-Variant",
    "InferenceComponentName": "X-Amzn-SageMaker-Inference-Component",
    "InferenceId": "X-Amzn-SageMaker-Inference-Id",
}


class HttpTransport:
    def __init__(self, url: str, timeout: float) -> None:
        try:
            self._url = urllib3.util.parse_url(url)
        except exceptions.LocationParseError:
            raise UsageError(f"endpoint={format_value(url)} is not a valid URL.") from None
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise UsageError(f"endpoint={format_value(url)} is not an http:// or https:// URL.")
        self._timeout = timeout
        # No retries: a request whose connection was lost may have run.
        self._pool = urllib3.connection_from_url(url, maxsize=64, timeout=timeout, retries=False)

    def send_request(self, body: bytes, fields: Mapping[str, str]) -> Response:
        """POST `body`. The keys of `fields` are those of SageMaker's InvokeEndpoint."""
        path = self._url.path or "/"
        if path == "/":
            path = "/endpoints/local/invocations" if "TargetModel" in fields else "/invocations"
        if self._url.query:
            path += f"?{self._url.query}"
        headers = {_HEADERS[key]: value for key, value in fields.items()}
        try:
            response = self._pool.urlopen("POST", path, body, headers, redirect=False)
        except exceptions.ReadTimeoutError:
            raise DeadlineExceeded(
                f"No response from {self._url.netloc} within {self._timeout:g} s. "
                "Increase the client's timeout."
            ) from None
        except exceptions.HTTPError as error:
            cause = error.__cause__ or error.args[-1]
            raise Unavailable(
                f"No response from {self._url.netloc}: {cause}. Is it running?"
            ) from error
        if response.status != 200:
            raise parse_error_response(response.status, response.data)
        return Response(response.data, response.headers.get("Content-Type", ""))
