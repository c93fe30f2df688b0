"""The endpoint client. It needs numpy and urllib3, and boto3 to call an endpoint by name."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from inference_kit.client import payloads
from inference_kit.client.responses import Response
from inference_kit.codecs import media
from inference_kit.errors import KitError, UsageError, format_value

__all__ = ["Client", "Response"]


class Client:
    """A thread-safe client for `endpoint`, which is a SageMaker endpoint name or a URL.

    `model`, `version`, `signature` and `outputs` select within an archive. `target_model`,
    `variant` and `inference_component` select within an endpoint. All of them can also be passed
    per call, as can `inference_id`, which SageMaker stores with captured data.
    """

    def __init__(
        self,
        endpoint: str,
        *,
        model: str | None = None,
        version: int | None = None,
        signature: str | None = None,
        outputs: Sequence[str] | None = None,
        target_model: str | None = None,
        variant: str | None = None,
        inference_component: str | None = None,
        inference_id: str | None = None,
        timeout: float | None = None,
        session: Any = None,
        serverless: bool = False,
        async_input: str | None = None,
    ) -> None:
        self._default_routing = {
            "model": model,
            "version": version,
            "signature": signature,
            "outputs": outputs,
            "target_model": target_model,
            "variant": variant,
            "inference_component": inference_component,
            "inference_id": inference_id,
        }
        timeout = timeout or (3600 if async_input else 70)  # SageMaker's own timeout is 60 s
        self._send_request: Callable[[bytes, Mapping[str, str]], Response]
        if "://" in endpoint:
            from inference_kit.client.http import HttpTransport

            if async_input or session:
                raise UsageError("async_input and session require an endpoint name, not a URL.")
            self._send_request = HttpTransport(endpoint, timeout).send_request
        elif re.fullmatch(r"[a-zA-Z0-9-]{1,63}", endpoint):
            from inference_kit.client.runtime import SageMakerTransport

            transport = SageMakerTransport(endpoint, timeout, session, serverless, async_input)
            self._send_request = transport.send_request
        else:
            raise UsageError(
                f"Invalid endpoint {format_value(endpoint)}: expected an endpoint name, or a URL "
                "such as http://127.0.0.1:8080."
            )

    def predict(self, data: Any, **routing: Any) -> Any:
        """Send arrays, a DataFrame, text or files. A `str` is text, and a `Path` is a file.

        Return the model's single output as an array, or several outputs as a dict of arrays.
        """
        body, content_type = payloads.encode_request(data)
        try:
            response = self.invoke(body, content_type, payloads.ACCEPT, **routing)
        except KitError as error:
            value = data[0] if isinstance(data, list | tuple) and data else data
            if isinstance(value, str) and media.detect_by_file_name(value) == media.IMAGE:
                raise type(error)(
                    f"{error} The str {format_value(value)} was sent as text. To send the file of "
                    "that name, pass a pathlib.Path."
                ) from error
            raise
        return payloads.decode_response(*response)

    def invoke(
        self, body: bytes, content_type: str, accept: str = "application/json", **routing: Any
    ) -> Response:
        """Send `body` unchanged, and return the response's body and content type."""
        fields = {"ContentType": content_type, "Accept": accept}
        fields |= _build_routing_fields(**{**self._default_routing, **routing})
        for name, value in fields.items():
            if not (value.isascii() and value.isprintable() and len(value) <= 1024):
                raise UsageError(
                    f"Invalid {name} header {format_value(value)}: expected at most 1024 "
                    "printable ASCII characters."
                )
        return self._send_request(body, fields)


def _build_routing_fields(
    model: str | None,
    version: int | None,
    signature: str | None,
    outputs: Sequence[str] | None,
    target_model: str | None,
    variant: str | None,
    inference_component: str | None,
    inference_id: str | None,
) -> dict[str, str]:
    """Return the InvokeEndpoint fields that select the model."""
    if model and model.endswith(".tar.gz"):
        raise UsageError(
            f"model={format_value(model)} is an archive name, but `model` selects a model inside "
            "an archive. For a multi-model endpoint, pass it as target_model."
        )
    attributes = {
        "tfs-model-name": [model] if model else [],
        "tfs-model-version": [] if version is None else [str(version)],
        "tfs-signature": [signature] if signature else [],
        "tfs-outputs": [outputs] if isinstance(outputs, str) else list(outputs or []),
    }
    for key, names in attributes.items():
        for name in names:
            if re.search(r"[,=+]", name):
                raise UsageError(
                    f"The custom attribute {key} cannot hold {format_value(name)}, which contains "
                    "a comma, = or +. Select it in inference.py."
                )
    header = ",".join(f"{key}={'+'.join(names)}" for key, names in attributes.items() if names)
    fields = {
        "CustomAttributes": header,
        "TargetModel": target_model,
        "TargetVariant": variant,
        "InferenceComponentName": inference_component,
        "InferenceId": inference_id,
    }
    return {key: str(value) for key, value in fields.items() if value not in (None, "")}
