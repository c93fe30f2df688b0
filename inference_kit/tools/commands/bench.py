"""`inference-kit bench MODEL`"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from inference_kit.errors import UsageError, format_names, format_value
from inference_kit.runtime.scope import STAGES
from inference_kit.tools.commands.flags import (
    add_env_argument,
    parse_positive_integer,
    parse_positive_number,
)
from inference_kit.tools.commands.script_flags import (
    MODEL_HELP,
    add_script_arguments,
    build_script_settings,
)

if TYPE_CHECKING:
    from inference_kit.tools.bench.formats import FormatResult


def configure(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("model", type=Path, metavar="MODEL", help=MODEL_HELP)
    add_argument("--sample", type=Path, metavar="FILE", help="also measure this request")
    add_argument(
        "--rows",
        type=parse_positive_integer,
        default=1,
        help="rows per synthetic request (default: 1)",
    )
    add_argument(
        "--clients", type=parse_positive_integer, default=8, help="concurrent clients (default: 8)"
    )
    add_argument(
        "--seconds", type=parse_positive_number, default=2, help="per measurement (default: 2)"
    )
    add_env_argument(parser)
    add_script_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from inference_kit.client.payloads import detect_content_type
    from inference_kit.tensors.signature import select_signature
    from inference_kit.tfs.saved_model.layout import find_models
    from inference_kit.tfs.saved_model.reader import read_signatures
    from inference_kit.tools.archive.script import read_script
    from inference_kit.tools.archive.staging import stage_model
    from inference_kit.tools.bench import formats
    from inference_kit.tools.bench.timing import RawRequest
    from inference_kit.tools.environment import build_local_environment

    with stage_model(args.model, build_script_settings(args)) as root:
        env = build_local_environment(dict(args.env), root=root)
        models, options = find_models(root), read_script(root).options
        single_name = next(iter(models)) if len(models) == 1 else None
        name = options.get("model") or env.get("SAGEMAKER_TFS_DEFAULT_MODEL_NAME", single_name)
        if name is None or name not in models:
            raise UsageError(f"Select one of the models {format_names(models)} with --model-name.")
        version = options.get("version") or max(models[name])
        signature = select_signature(
            read_signatures(models[name][version]), options.get("signature")
        )
        contents = formats.build_requests(signature, args.rows)
        if args.sample:
            body = args.sample.read_bytes()
            contents["--sample"] = (
                body,
                detect_content_type(args.sample, body),
                "application/json",
            )
        attributes = (
            f"tfs-model-name={name},tfs-model-version={version},tfs-signature={signature.name}"
        )
        if not attributes.isprintable():
            raise UsageError(
                f"{format_value(attributes)} is not a valid header value. Rename the model or "
                "signature."
            )
        with formats.start_with_json_baseline(root, env) as (endpoint, json_port):
            print(endpoint.description, file=sys.stderr)
            ports = dict.fromkeys(contents, endpoint.port) | {formats.JSON_BASELINE: json_port}
            requests = {key: RawRequest(ports[key], *contents[key], attributes) for key in contents}
            results, errors = formats.measure_formats(
                endpoint, requests, args.seconds, args.clients
            )
    _print_table(results, results.get(formats.JSON_BASELINE))
    for key, error in errors.items():
        print(f"{key} was rejected. {error}")
    return 0 if results.keys() - {formats.JSON_BASELINE} else 1


def _print_table(results: dict[str, "FormatResult"], baseline: "FormatResult | None") -> None:
    titles = ("median ms", "p99 ms", "speedup", "requests/s", "errors", *STAGES)
    widths = [max(len(title), 6) for title in titles]
    print(f"{'':18}", *map(str.rjust, titles, widths))
    for name, result in sorted(results.items(), key=lambda item: item[1] is baseline):
        latencies, stage_ms = result.latencies, result.stage_ms
        cells = (
            f"{latencies.median:.2f}",
            f"{latencies.p99:.2f}",
            f"{baseline.latencies.median / latencies.median:.1f}x" if baseline else "-",
            f"{result.load.requests_per_second:.0f}",
            str(result.load.error_count),
            *(f"{stage_ms[stage]:.2f}" if stage_ms else "-" for stage in STAGES),
        )
        print(f"{name:18}", *map(str.rjust, cells, widths))
