"""Takes the flags that the container gives tensorflow_model_server."""

import argparse
import re
import sys
import time
from pathlib import Path

import tensorflow as tf
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from inference_kit.tools.local.embedded.batching import Batching
from inference_kit.tools.local.embedded.extra_ops import load_extra_ops
from inference_kit.tools.local.embedded.grpc_api import start_grpc
from inference_kit.tools.local.embedded.rest_api import RestServer
from inference_kit.tools.local.embedded.servables import Servable, Servables


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("port", "rest_api_port", "max_num_load_retries"):
        parser.add_argument(f"--{name}", type=int)
    for pool in ("intra", "inter"):
        parser.add_argument(f"--tensorflow_{pool}_op_parallelism", type=int, default=0, dest=pool)
    parser.add_argument("--model_config_file", type=Path)
    parser.add_argument("--enable_batching")
    parser.add_argument("--batching_parameters_file", type=Path)
    args = parser.parse_args()

    tf.get_logger().setLevel("ERROR")
    threads = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=args.intra, inter_op_parallelism_threads=args.inter
    )
    batching_parameters = None
    if args.enable_batching == "true":
        pairs = re.findall(r"(\w+) \{ value: (\d+) \}", args.batching_parameters_file.read_text())
        batching_parameters = {name: int(value) for name, value in pairs}

    load_extra_ops()
    servables, start_time = Servables(), time.monotonic()
    config = text_format.Parse(args.model_config_file.read_text(), ModelServerConfig())
    for model in config.model_config_list.config:
        for version_directory in Path(model.base_path).iterdir():
            if version_directory.name.isdecimal():
                batching = Batching(batching_parameters) if batching_parameters else None
                try:
                    servables.add_servable(
                        Servable(model.name, version_directory, threads, batching)
                    )
                except Exception as error:
                    sys.exit(
                        f"Loading servable {model.name!r} from {version_directory} failed: {error}"
                    )

    print(f"The models loaded in {time.monotonic() - start_time:.2f} s.", flush=True)
    grpc_server = start_grpc(servables, args.port)
    RestServer(servables, args.rest_api_port).serve_forever()
    grpc_server.stop(0)


main()
