"""The transport for an endpoint name, through the SageMaker runtime API."""

import random
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from inference_kit.client.responses import Response, parse_error_response, unwrap_model_error
from inference_kit.errors import DeadlineExceeded, TooLarge, Unavailable, UsageError, format_value

try:
    import boto3
    from botocore import exceptions
    from botocore.config import Config
except ImportError:
    raise UsageError("Calling an endpoint by name needs boto3: pip install boto3") from None

# AWS documents both 6 MiB and 25 MB for real-time endpoints, so only the larger limit is enforced.
API_REFERENCE_MAX_BYTES = 6 << 20
MAX_BODY_BYTES = {"real-time": 25 << 20, "serverless": 4 << 20, "async": 1 << 30}
_SIZE_HINTS = {
    "application/x-npy": "a narrower dtype (float32, float16 or uint8), or images as JPEG files",
    "application/x-npz": "narrower dtypes (float32, float16, int32), or images as JPEG files",
    "application/json": "arrays as npy or npz, or images as JPEG files",
}
RETRY_DELAYS_SECONDS = (0.25, 1.0, 3.0)
# SageMaker returns these errors before the request reaches a container.
_RETRYABLE_CODES = ("ThrottlingException", "ModelNotReadyException")


class SageMakerTransport:
    def __init__(
        self, name: str, timeout: float, session: Any, serverless: bool, async_input: str | None
    ) -> None:
        if async_input and not async_input.startswith("s3://"):
            raise UsageError(
                f"async_input is {format_value(async_input)}; expected s3://bucket/prefix."
            )
        self._name = name
        self._timeout = timeout
        self._async_input = async_input
        self._endpoint_type = (
            "async" if async_input else "serverless" if serverless else "real-time"
        )
        with self._translate_errors():
            session = session or boto3.Session()
            config = Config(
                read_timeout=timeout,
                max_pool_connections=64,
                # botocore would also retry after a read timeout, and so run the request twice.
                retries={"mode": "standard", "total_max_attempts": 1},
                tcp_keepalive=True,
            )
            self._runtime = session.client("sagemaker-runtime", config=config)
            self._s3: Any = session.client("s3") if async_input else None

    def send_request(self, body: bytes, fields: Mapping[str, str]) -> Response:
        if len(body) > (max_bytes := MAX_BODY_BYTES[self._endpoint_type]):
            reason = f"the limit of a {self._endpoint_type} endpoint is {max_bytes:,}"
            raise _make_size_error(body, fields, reason)
        with self._translate_errors():
            if self._async_input:
                return self._invoke_async(self._async_input, body, fields)
            try:
                response = self._call_with_retry(self._runtime.invoke_endpoint, Body=body, **fields)
            except (exceptions.ClientError, exceptions.ConnectionClosedError) as error:
                if _is_size_error(error, len(body)):
                    reason = f"SageMaker rejected it ({error})"
                    raise _make_size_error(body, fields, reason) from error
                raise
            return Response(response["Body"].read(), response.get("ContentType", ""))

    def _call_with_retry(self, operation: Callable[..., Any], **params: Any) -> Any:
        """Call `operation`, and retry only if the request cannot have reached a container."""
        for delay_seconds in RETRY_DELAYS_SECONDS:
            try:
                return operation(EndpointName=self._name, **params)
            except (exceptions.EndpointConnectionError, exceptions.ConnectTimeoutError):
                pass
            except exceptions.ClientError as error:
                if error.response["Error"].get("Code") not in _RETRYABLE_CODES:
                    raise
            time.sleep(delay_seconds * random.uniform(0.5, 1))
        return operation(EndpointName=self._name, **params)

    def _invoke_async(self, prefix: str, body: bytes, fields: Mapping[str, str]) -> Response:
        """Upload the request under `prefix`, and poll S3 for the response."""
        if fields.keys() & {"TargetModel", "TargetVariant", "InferenceComponentName"}:
            raise UsageError("An async call takes no target_model, variant or inference_component.")
        uri = f"{prefix.rstrip('/')}/{uuid.uuid4()}"
        self._s3.put_object(**_parse_s3_uri(uri), Body=body)
        try:
            locations = self._call_with_retry(
                self._runtime.invoke_endpoint_async,
                InputLocation=uri,
                InvocationTimeoutSeconds=3600,
                **fields,
            )
        except exceptions.ClientError:
            self._delete_object(uri)
            raise
        output_uri, failure_uri = locations["OutputLocation"], locations.get("FailureLocation")
        deadline, delay_seconds = time.monotonic() + self._timeout, 0.1
        while time.monotonic() < deadline:
            if response := self._fetch_object(output_uri):
                self._delete_object(uri)
                return response
            if failure_uri and (failure := self._fetch_object(failure_uri)):
                self._delete_object(uri)
                raise parse_error_response(500, failure.body)
            time.sleep(delay_seconds)
            delay_seconds = min(delay_seconds * 1.5, 5)
        raise DeadlineExceeded(
            f"No response within {self._timeout:g} s. The request stays queued, and its response "
            f"will be at {output_uri}. If that object exists, the caller lacks s3:GetObject on it."
        )

    def _fetch_object(self, uri: str) -> Response | None:
        """Return the S3 object at `uri`, or None if it does not exist yet."""
        try:
            response = self._s3.get_object(**_parse_s3_uri(uri))
        except exceptions.ClientError as error:
            code, message = (error.response["Error"].get(key, "") for key in ("Code", "Message"))
            # Without s3:ListBucket, S3 reports a missing key as AccessDenied.
            is_unreadable = "s3:GetObject" in message or "kms:" in message
            if code == "NoSuchKey" or (code == "AccessDenied" and not is_unreadable):
                return None
            raise
        return Response(response["Body"].read(), response.get("ContentType", ""))

    def _delete_object(self, uri: str) -> None:
        with suppress(exceptions.ClientError):  # s3:DeleteObject is optional for callers
            self._s3.delete_object(**_parse_s3_uri(uri))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert botocore's exceptions to KitError subclasses."""
        try:
            yield
        except exceptions.ClientError as error:
            details = error.response["Error"]
            if details.get("Code") == "ModelError":
                raise unwrap_model_error({**details, **error.response}) from error
            status = error.response["ResponseMetadata"].get("HTTPStatusCode", 400)
            is_transient = status == 429 or status >= 500 or details.get("Code") in _RETRYABLE_CODES
            raise (Unavailable if is_transient else UsageError)(f"{self._name}: {error}") from error
        except exceptions.ReadTimeoutError as error:
            raise DeadlineExceeded(
                f"No response from {self._name} within {self._timeout:g} s. "
                "The request may have run."
            ) from error
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise Unavailable(f"No response from {self._name}: {error}") from error
        except exceptions.BotoCoreError as error:
            raise UsageError(
                f"Cannot call {self._name}: {error}. Check the AWS region and credentials."
            ) from error


def _parse_s3_uri(uri: str) -> dict[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _is_size_error(error: Any, body_bytes: int) -> bool:
    """Return whether `error` is one of SageMaker's responses to an oversized body."""
    if isinstance(error, exceptions.ConnectionClosedError):
        return body_bytes > API_REFERENCE_MAX_BYTES
    if error.response["ResponseMetadata"].get("HTTPStatusCode") == 413:
        return True
    details = error.response["Error"]
    message = details.get("Message", "").lower()
    is_length_error = "length" in message and body_bytes > MAX_BODY_BYTES["serverless"]
    return details.get("Code") != "ModelError" and (is_length_error or "oversize" in message)


def _make_size_error(body: bytes, fields: Mapping[str, str], reason: str) -> TooLarge:
    hint = _SIZE_HINTS.get(fields["ContentType"], "smaller files")
    return TooLarge(
        f"The request is {len(body):,} bytes, and {reason}. Send fewer rows per request, or "
        f"{hint}. An async endpoint accepts 1 GB, and `inference-kit transform` splits a file."
    )
