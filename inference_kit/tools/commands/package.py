"""`inference-kit package MODEL -o model.tar.gz`"""

import argparse
from pathlib import Path

from inference_kit.tools.commands import script_flags
from inference_kit.tools.commands.export import add_export_arguments
from inference_kit.tools.commands.flags import parse_existing_file, print_note

_HELP_BY_SWITCH = {
    "--skip-check": "write the archive despite faults, for example for a custom image",
    "--no-script": "omit Python: only JSON and CSV, which is faster for small rows (see `tune`)",
    "--no-optimize": "do not freeze a convolutional model or fold its batch normalization",
    "--allow-random": "declare that the model's random operations at inference are intended",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help=script_flags.MODEL_HELP)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("model.tar.gz"),
        metavar="FILE",
        help="default: model.tar.gz",
    )
    parser.add_argument(
        "--image",
        "--target",
        metavar="VERSION",
        help="AWS's image: 2.19, 2.20 or 2.21 (default: the archive's, else 2.21, or 2.19 on arm)",
    )
    script_flags.add_arch_argument(parser)
    parser.add_argument(
        "--sample",
        type=parse_existing_file,
        metavar="FILE",
        help="a real request for `check` and `deploy` to send; a header records the column names",
    )
    for switch, help_text in _HELP_BY_SWITCH.items():
        parser.add_argument(switch, action="store_true", help=help_text)
    add_export_arguments(parser)
    script_flags.add_script_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from inference_kit.tools.export.convert import ExportOptions
    from inference_kit.tools.package.build import build_archive

    settings = script_flags.build_script_settings(args)
    result = build_archive(
        args.model,
        args.output,
        settings,
        args.image,
        args.arch,
        note=print_note,
        progress=lambda total: tqdm(
            total=total, desc="packing", unit="B", unit_scale=True, leave=False, disable=None
        ),
        sample_file=args.sample,
        check=not args.skip_check,
        script=not args.no_script,
        optimize=not args.no_optimize,
        allow_random=args.allow_random,
        export_options=ExportOptions(args.trust_code, args.custom_objects),
    )
    print("\n".join(result.summary_lines))
    print(f"Wrote {args.output} ({args.output.stat().st_size / 1e6:,.1f} MB) for {result.target}.")
    if args.skip_check or not result.has_reference:
        return 0
    from inference_kit.tools.check.live_types import LiveCheckOptions
    from inference_kit.tools.check.report import check_archive

    # The user's script or flags may change the predictions intentionally.
    options = LiveCheckOptions(compare=not (settings.code or settings.has_generator_flags))
    report = check_archive(args.output, options, print_note)
    print("\n".join(report.format_lines()))
    return int(report.fault_count > 0)
