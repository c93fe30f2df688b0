"""A serializer and a deserializer for the `sagemaker` SDK, v2 and v3."""

from contextlib import closing
from typing import Any

from inference_kit.client import payloads

# v3 requires subclasses of its own base classes, which have another path than in v2.
try:
    from sagemaker.core.deserializers.base import BaseDeserializer
    from sagemaker.core.serializers.base import BaseSerializer
except ImportError:
    from sagemaker.deserializers import BaseDeserializer
    from sagemaker.serializers import BaseSerializer


class Serializer(BaseSerializer):  # type: ignore[misc]
    """Encodes the data that `Client.predict` accepts, without pickle."""

    # The SDK reads CONTENT_TYPE before it passes the data, so the endpoint detects the format.
    CONTENT_TYPE = "application/octet-stream"

    def serialize(self, data: Any) -> bytes:
        return payloads.encode_request(data, has_content_type_header=False)[0]


class Deserializer(BaseDeserializer):  # type: ignore[misc]
    """Decodes a response as `Client.predict` does."""

    ACCEPT = payloads.ACCEPT

    def deserialize(self, stream: Any, content_type: str) -> Any:
        with closing(stream):
            return payloads.decode_response(stream.read(), content_type)
