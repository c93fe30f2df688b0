"""`inference-kit inspect MODEL`"""

import argparse
import json
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inference_kit.tools.commands.flags import print_note
from inference_kit.tools.commands.script_flags import MODEL_HELP


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help=MODEL_HELP)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    from inference_kit.tensors.signature import DEFAULT_SIGNATURE
    from inference_kit.tfs.saved_model.reader import read_signatures
    from inference_kit.tools.archive import sources
    from inference_kit.tools.inspection.report import (
        build_signature_report,
        find_script,
        iter_model_warnings,
    )
    from inference_kit.tools.signatures import describe

    with sources.open_source(args.model, include_weights=False, note=print_note) as source:
        models, script = source.models, find_script(source)
        signatures = {
            name: read_signatures(versions[max(versions)]) for name, versions in models.items()
        }
    reports: dict[str, Any] = {}
    for model, model_signatures in signatures.items():
        client_options = {"model": model} if len(models) > 1 else {}
        reports[model] = {
            "versions": list(models[model]),
            "warnings": list(iter_model_warnings(model_signatures)),
            "signatures": {
                name: build_signature_report(
                    signature,
                    client_options | ({} if name == DEFAULT_SIGNATURE else {"signature": name}),
                    script,
                )
                for name, signature in model_signatures.items()
            },
        }
    if args.json:
        # JSON has no NaN, which a feature's default may be.
        print(json.dumps(json.loads(json.dumps({"models": reports}), parse_constant=str), indent=2))
        return 0
    for model, report in reports.items():
        *older, newest = report["versions"]
        also = f" (also {', '.join(map(str, older))})" if older else ""
        print(f"Model {describe.format_name(model)}, version {newest}{also}")
        _print_warnings(report)
        for name, details in report["signatures"].items():
            print(f"\nSignature {describe.format_name(name)} ({details['method']})")
            print("\n".join(describe.format_signature(signatures[model][name])))
            _print_warnings(details)
            if request := details["request"]:
                print("\n" + textwrap.indent(request.get("curl") or request["python"], "  "))
        print()
    return 0


def _print_warnings(report: Mapping[str, Any]) -> None:
    for warning in report["warnings"]:
        print(textwrap.fill(warning, 100, initial_indent="  warning: ", subsequent_indent="    "))
