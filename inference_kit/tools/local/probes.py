"""Calls a local TF Serving directly, without a script."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import grpc

from inference_kit.errors import InternalError
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.ndarrays import make_object_array
from inference_kit.tensors.protos.messages import pb
from inference_kit.tensors.signature import Signature
from inference_kit.tfs import tensor_protos
from inference_kit.tools.local.processes import LOOPBACK

PREDICT = "/tensorflow.serving.PredictionService/Predict"
CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
]


@dataclass(frozen=True)
class Probe:
    """Inputs for one signature of one SavedModel."""

    model: str
    version_directory: Path  # named after its version
    signature: Signature
    inputs: Mapping[str, Array]

    def serialize_request(self) -> bytes:
        """Return the serialized PredictRequest."""
        version, specs = {"value": int(self.version_directory.name)}, self.signature.inputs
        spec = {"name": self.model, "version": version, "signature_name": self.signature.name}
        return tensor_protos.serialize_predict_request(
            pb.PredictRequest(model_spec=spec).SerializeToString(),
            [
                (name, specs[name].dtype, _encode_strings(array))
                for name, array in self.inputs.items()
            ],
        )

    def fetch_outputs(self, port: int) -> dict[str, Array]:
        """Call Predict on `port`. Raise ServerFault if the call fails."""
        try:
            return tensor_protos.parse_predict_response(
                call_grpc_method(port, PREDICT, self.serialize_request())
            )
        except grpc.RpcError as error:
            raise InternalError(str(error.details()).strip().partition("\n")[0][:200]) from None


def _encode_strings(array: Array) -> Array:
    if array.dtype != object:
        return array
    return make_object_array(
        [s.encode() if isinstance(s, str) else s for s in array.flat], array.shape
    )


def call_grpc_method(port: int, method: str, request: bytes) -> bytes:
    with grpc.insecure_channel(f"{LOOPBACK}:{port}", CHANNEL_OPTIONS) as channel:
        return bytes(channel.unary_unary(method)(request, timeout=600))
