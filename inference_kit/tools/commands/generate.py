"""`inference-kit generate MODEL -o code/`"""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path

from inference_kit.tools.commands.flags import print_note
from inference_kit.tools.commands.script_flags import (
    MODEL_HELP,
    add_script_arguments,
    build_script_settings,
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help=MODEL_HELP)
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("code"), metavar="DIR", help="default: code"
    )
    parser.add_argument("--force", action="store_true", help="overwrite files that were edited")
    add_script_arguments(parser, accepts_code=False)


def run(args: argparse.Namespace) -> int:
    from inference_kit.tools.archive import sources
    from inference_kit.tools.codegen import directory, render
    from inference_kit.tools.dependencies import kit

    with sources.open_source(args.model, include_weights=False, note=print_note) as source:
        rendered = render.render_script(source.models, build_script_settings(args), source.root)
    if args.parquet:
        rendered = replace(rendered, requirements=(*rendered.requirements, kit.PARQUET_REQUIREMENT))
    directory.write_script(rendered, args.output, args.force)
    notes = list(rendered.notes)
    if (args.output / "lib").exists():
        notes.append(
            f"{args.output / 'lib'} makes the container skip requirements.txt, so use it "
            "with `inference-kit package`, and not as the SDK's source_dir."
        )
    else:
        notes.append(
            "As the SageMaker SDK's source_dir, this directory needs network access for pip at "
            "startup, and gets none of the environment variables that `deploy` sets (workers, "
            "timeouts, batching). Pass env=container_definition(MODEL_ARCHIVE, source_dir=DIR)"
            '["Environment"]; see docs/sagemaker-sdk.md.'
        )
    for text in notes:
        print_note(text)
    print(
        f"Wrote {args.output / render.SCRIPT_NAME}, with the kit and requirements.txt beside it. "
        "Next:"
    )
    for command in ("serve", "package"):
        print(
            "  " + shlex.join(["inference-kit", command, str(args.model), f"--code={args.output}"])
        )
    return 0
