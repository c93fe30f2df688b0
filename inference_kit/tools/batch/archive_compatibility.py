"""Rejects a job whose archive would ignore its flags, or cannot decode its files."""

import json
from collections.abc import Mapping
from pathlib import Path

from inference_kit.codecs import media
from inference_kit.errors import UsageError, format_value
from inference_kit.options import parse_environment_options
from inference_kit.tools.archive.script import read_script
from inference_kit.tools.batch.rules import JobRules

TABLE_OPTIONS = ("columns", "keep", "missing", "separator", "decimal", "header")


def validate_job_options(root: Path, env: Mapping[str, str]) -> None:
    """A script's keywords override the job's variables, and 0.1.0 reads only `columns` of these."""
    job_options, script_options = parse_environment_options(env), read_script(root).options
    manifest = root / "code/lib/inference-kit.json"
    version = json.loads(manifest.read_bytes()).get("inference_kit") if manifest.is_file() else None
    for name in job_options.keys() & TABLE_OPTIONS:
        if version == "0.1.0" and name != "columns":
            raise UsageError(
                f"The archive's kit, {version}, is too old for --{name}. Repackage it."
            )
        value = script_options.get(name)
        value = list(value) if isinstance(value, tuple) else value
        if value is not None and str(value) != str(job_options[name]):
            raise UsageError(
                f"The archive's script sets {name}={format_value(value)}, which overrides "
                f"--{name}. Omit the flag, or package the model without that option."
            )


def validate_parquet_support(root: Path, rules: JobRules) -> None:
    if not rules.uses_parquet or (root / "code/lib/pyarrow").is_dir():
        return
    requirements = root / "code/requirements.txt"
    if not (requirements.is_file() and b"pyarrow" in requirements.read_bytes()):
        raise UsageError(
            f"The archive does not support {media.PARQUET}. Package it with --parquet."
        )
