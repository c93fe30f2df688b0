"""The subset of TensorFlow and TF Serving protobuf messages that inference_kit uses."""
