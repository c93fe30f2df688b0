"""The method of AWS's gRPC sample: TensorFlow's own conversions, and a channel for each request."""

import usual  # first, since it makes TensorFlow importable

# isort: split
import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

OPTIONS = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]


def handler(data, context):
    request = predict_pb2.PredictRequest()
    request.model_spec.name = context.model_name
    for name, values in usual.decode_request(data, context).items():
        dtype = usual.INPUTS[context.model_name][name]
        if dtype != "string":  # make_tensor_proto is far slower on lists
            values = np.asarray(values, dtype)
        request.inputs[name].CopyFrom(tf.make_tensor_proto(values, dtype))
    with grpc.insecure_channel(f"127.0.0.1:{context.grpc_port}", OPTIONS) as channel:
        response = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, 600)
    return usual.encode_response(
        {k: tf.make_ndarray(v) for k, v in response.outputs.items()}, context
    )
