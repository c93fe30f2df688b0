"""The required message fields, numbered as in tensorflow/core and tensorflow_serving/apis."""

from inference_kit.tensors.protos.schema import build_message_classes

SCHEMA = {
    "Dim": ["1 int64 size"],
    "Shape": ["2 repeated Dim dim", "3 bool unknown_rank"],
    # Numeric values bypass protobuf, which would copy them twice: see tensor_protos.py.
    "Tensor": ["1 int32 dtype", "2 Shape tensor_shape", "8 repeated bytes string_val"],
    "TensorInfo": [
        "1 string name",
        "2 int32 dtype",
        "3 Shape tensor_shape",
        "4 bytes coo_sparse",
        "5 bytes composite_tensor",
    ],
    "SignatureDef": [
        "1 map TensorInfo inputs",
        "2 map TensorInfo outputs",
        "3 string method_name",
        "4 map bytes defaults",
    ],
    "SignatureDefMap": ["1 map SignatureDef signature_def"],
    "Version": ["1 int64 value"],
    "ModelSpec": ["1 string name", "2 Version version", "3 string signature_name"],
    "PredictRequest": ["1 ModelSpec model_spec", "3 repeated string output_filter"],
    "MetadataRequest": ["1 ModelSpec model_spec", "2 repeated string metadata_field"],
    "PackedSignatures": ["2 SignatureDefMap value"],
    "MetadataResponse": ["1 ModelSpec model_spec", "2 map PackedSignatures metadata"],
    "BytesList": ["1 repeated bytes value"],
    "FloatList": ["1 repeated float value"],
    "Int64List": ["1 repeated int64 value"],
    "Feature": ["1 BytesList bytes_list", "2 FloatList float_list", "3 Int64List int64_list"],
    "Features": ["1 map Feature feature"],
    "Example": ["1 Features features"],
}

pb = build_message_classes(SCHEMA)
