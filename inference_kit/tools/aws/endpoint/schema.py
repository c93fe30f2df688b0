"""Reads an archive's request and response schema, and compares it with the deployed one."""

import ast
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from inference_kit.errors import KitError, UsageError
from inference_kit.tensors.signature import TensorSpec, format_shape
from inference_kit.tfs.saved_model.layout import find_models
from inference_kit.tfs.saved_model.reader import read_signatures
from inference_kit.tools.archive.sample import get_declared_inputs
from inference_kit.tools.archive.script import parse_file, read_script
from inference_kit.tools.aws.archives import UnpackedArchive, open_archive
from inference_kit.tools.aws.arguments import format_differences
from inference_kit.tools.aws.client import AwsClient
from inference_kit.tools.aws.endpoint.spec import EndpointSpec
from inference_kit.tools.aws.endpoint.state import get_model_data_uri
from inference_kit.tools.aws.resources import ARCHIVE_TAG, SCHEMA_TAG

type Schema = dict[str, Any]

_LABEL_NAME = re.compile(r"(?i)\w*(labels|label_(map|names)|classes|class_names|id2label)")
_NEW_OPTIONAL_INPUT = re.compile(r'\+ signatures\..* optional"$')
_MAX_DIFFERENCES = 20
_HINT = "If every caller is ready for the new schema, pass --allow-schema-change."


def build_archive_tags(archive: UnpackedArchive) -> dict[str, str]:
    """Return the model tags that identify `archive`, even after its S3 object is overwritten."""
    tags = {ARCHIVE_TAG: archive.sha256}
    with suppress(KitError):  # --skip-check allows an archive that the kit cannot read
        schema = json.dumps(read_schema(archive.root), sort_keys=True, default=str)
        tags[SCHEMA_TAG] = hashlib.sha256(schema.encode()).hexdigest()[:16]
    return tags


def check_schema(
    aws: AwsClient, old_spec: EndpointSpec, spec: EndpointSpec, archive: UnpackedArchive
) -> None:
    """Raise if replacing the deployed archive with `archive` can break existing callers."""
    old_tags, uri = old_spec.archive_tags, get_model_data_uri(old_spec.container)
    if old_tags.items() & spec.archive_tags.items():
        return
    try:
        if uri == archive.source:
            raise UsageError(f"{uri} may have been overwritten since its deployment.")
        with open_archive(aws, uri, None, old_spec.instance_type) as deployed:
            if old_tags.get(ARCHIVE_TAG) not in (None, deployed.sha256):
                raise UsageError(f"{uri} was overwritten after its deployment.")
            lines = find_breaking_changes(read_schema(deployed.root), read_schema(archive.root))
    except KitError as error:
        if SCHEMA_TAG not in old_tags:
            aws.report(f"Warning: the schema was not compared with the deployed one. {error}")
            return
        lines = [f"The schema hashes differ, and details are unavailable: {error}"]
    if lines:
        if len(lines) > _MAX_DIFFERENCES:
            lines[_MAX_DIFFERENCES:] = [f"and {len(lines) - _MAX_DIFFERENCES} more"]
        aws.report(
            "\n  ".join([f"Schema changes from {spec.name} to {archive.path.name}:", *lines])
        )
        raise UsageError(f"The update changes the schema, so nothing was changed on AWS. {_HINT}")


def find_breaking_changes(old: Schema, new: Schema) -> list[str]:
    """Return the differences, except added signatures, optional inputs and column names."""
    new = {key: value for key, value in new.items() if key in old}
    return [line for line in format_differences(old, new) if not _NEW_OPTIONAL_INPUT.match(line)]


def read_schema(root: Path) -> Schema:
    """Return the inputs and outputs of each signature, and what the script adds to them."""
    script, models = read_script(root), find_models(root)
    options = {name: script.options.get(name) for name in ("model", "signature", "keep")}
    schema: Schema = {"options": {name: value for name, value in options.items() if value}}
    for model_name, versions in models.items():
        directory = versions.get(script.options.get("version", -1), versions[max(versions)])
        for name, signature in read_signatures(directory).items():
            output_names = script.options.get("outputs") or list(signature.outputs)
            outputs = {key: spec for key, spec in signature.outputs.items() if key in output_names}
            path = f"{model_name}/{name}" if len(models) > 1 else name
            if columns := script.options.get("columns") or signature.column_names:
                schema[f"columns.{path}"] = columns
            schema[f"signatures.{path}"] = {
                "inputs": _format_specs(get_declared_inputs(script) or signature.column_specs),
                "outputs": _format_specs(outputs),
                **({"output_order": output_names} if len(outputs) > 1 else {}),
            }
    tree = parse_file(root / "code/inference.py") if script.names else ast.Module([], [])
    start = re.search(r"enumerate\(labels, start=(\d+)\)", ast.unparse(tree))
    label_maps = [
        {str(class_id): label for class_id, label in labels.items()}
        if isinstance(labels, dict)
        else dict(enumerate(labels, int(start[1]) if start else 0))
        for labels in _read_label_lists(root / "code", tree)
    ]
    schema["labels"] = label_maps[0] if len(label_maps) == 1 else dict(enumerate(label_maps))
    schema["response_keys"] = dict.fromkeys(_list_response_keys(tree), "present")
    return schema


def _format_specs(specs: Mapping[str, TensorSpec]) -> dict[str, str]:
    return {
        name: f"{spec.dtype.name} {format_shape(spec.shape)}{' optional' * spec.optional}"
        for name, spec in specs.items()
    }


def _read_label_lists(code_directory: Path, tree: ast.Module) -> Iterator[Any]:
    """Yield the lists and dicts in files and module constants whose names match _LABEL_NAME."""
    values = []
    for path in sorted([*code_directory.glob("*.txt"), *code_directory.glob("*.json")]):
        if _LABEL_NAME.fullmatch(path.stem):
            text = path.read_text("utf-8-sig", "backslashreplace")
            values.append([line.strip() for line in text.splitlines() if line.strip()])
            with suppress(ValueError):
                values[-1] = json.loads(text) if path.suffix == ".json" else values[-1]
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if _LABEL_NAME.fullmatch(ast.unparse(target)):
                with suppress(ValueError, TypeError):
                    values.append(ast.literal_eval(node.value))
    return (value for value in values if isinstance(value, list | tuple | dict))


def _list_response_keys(tree: ast.Module) -> Iterator[str]:
    """Yield the keys of the dict literals that `postprocess` returns."""
    for function in tree.body:
        if isinstance(function, ast.FunctionDef) and function.name == "postprocess":
            for node in ast.walk(function):
                if isinstance(node, ast.Return) and isinstance(node.value, ast.Dict):
                    keys = (key for key in node.value.keys if isinstance(key, ast.Constant))
                    yield from (str(key.value) for key in keys)
