"""`inference-kit export MODEL -o export`"""

import argparse
import shlex
from pathlib import Path

from inference_kit.tools.commands.flags import parse_existing_file, print_note


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        type=Path,
        help="a .keras or .h5 file, or a Hugging Face directory",
    )
    add("-o", "--output", type=Path, default=Path("export"), metavar="DIR", help="default: export")
    add_export_arguments(parser)


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help="load Lambda layers and pickled weights, which can run arbitrary code",
    )
    parser.add_argument(
        "--custom-objects",
        type=parse_existing_file,
        metavar="FILE",
        help="a Python file that defines a Keras model's custom layers, functions and globals",
    )


def run(args: argparse.Namespace) -> int:
    from inference_kit.tools.export.convert import ExportOptions, export_model

    options = ExportOptions(args.trust_code, args.custom_objects)
    print(f"Wrote {export_model(args.model, args.output, print_note, options)}. Next:")
    print("  " + shlex.join(["inference-kit", "package", str(args.output), "-o", "model.tar.gz"]))
    return 0
