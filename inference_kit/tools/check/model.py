"""TF Serving's rules for one SavedModel: whether it loads, and whether its signatures run."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from inference_kit.errors import UsageError, format_names, format_value
from inference_kit.tfs.saved_model.reader import AnalyzedSignature, read_signatures
from inference_kit.tools import model_records, targets
from inference_kit.tools.check.finding import Finding
from inference_kit.tools.operations import (
    GraphRequirements,
    find_unsupported_operations,
    read_graph_requirements,
)

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


def check_model(
    directory: Path, name: str, target: targets.Target | None = None, allow_random: bool = False
) -> Iterator[Finding]:
    """Check the SavedModel in `directory`, whose path in the archive is `name`."""
    try:
        signatures, requirements = read_signatures(directory), read_graph_requirements(directory)
    except UsageError as error:
        problem, _, fix = (
            str(error).replace(str(directory), format_value(name)[1:-1]).rpartition(". ")
        )
        yield Finding("unreadable-model", f"{problem}.", fix)
        return
    subject = f"The model in {format_value(name)}"
    if not _has_complete_checkpoint(directory, requirements):
        yield Finding(
            "missing-weights",
            f"{subject} has variables, and files in its variables/ are missing.",
            "Copy the complete SavedModel directory, or export it again.",
        )
    if not signatures:
        yield Finding(
            "no-signature",
            f"{subject} has no signature, so it cannot be called.",
            "Export it with model.export(PATH), or pass signatures= to tf.saved_model.save.",
        )
    if variable_names := requirements.unrestored_variables:
        yield Finding(
            "unsaved-variables",
            f"{subject} reads variables that are never initialized "
            f"({format_names(variable_names, 3)}), so every request fails. tf.saved_model.save "
            "causes this for a Keras 3 model.",
            "Export it with model.export(PATH), or with keras.export.ExportArchive.",
        )
    operation_findings = list(
        _check_operations(requirements, subject, target or targets.get_target())
    )
    yield from operation_findings
    if not any(finding.is_fault for finding in operation_findings):
        allow_random |= model_records.RANDOM_OPS_RECORD in model_records.read_valid_records(
            directory
        )
        yield from _check_effects(signatures, subject, allow_random)


def _check_operations(
    requirements: GraphRequirements, subject: str, target: targets.Target
) -> Iterator[Finding]:
    if requirements.requires_xla or "XlaCallModule" in requirements.executed_operations:
        yield Finding(
            "needs-xla",
            f"{subject} requires XLA, which is disabled in the container's TF Serving, so every "
            "request fails.",
            "Export it without jit_compile=True, and from Keras with the TensorFlow backend.",
        )
    if unsupported := find_unsupported_operations(requirements, target):
        yield Finding(
            "unknown-op",
            f"{subject} uses operations that {target} lacks: {format_names(unsupported, 8)}.",
            "Use an --image that has them, replace them, or move that step to inference.py.",
        )
    if requirements.loaded_operations & _PYTHON_OPS:
        yield Finding(
            "python-op",
            f"{subject} calls Python (tf.py_function), which TF Serving does not support.",
            "Move that step to inference.py, and export again.",
            is_fault=bool(requirements.executed_operations & _PYTHON_OPS),
        )


def _check_effects(
    signatures: Mapping[str, AnalyzedSignature], subject: str, allow_random: bool
) -> Iterator[Finding]:
    consequence = "Such calls are never retried, bisected, batched or warmed up."
    if not allow_random and (description := _describe_effect(signatures, "random")):
        yield Finding(
            "random-op",
            f"{subject} runs random operations {description}, so equal requests get different "
            "predictions. model.export() leaves Keras's augmentation layers active.",
            "Package the .keras file instead, or export with training=False. If the randomness "
            "is intended, run `inference-kit package` with --allow-random.",
        )
    if description := _describe_effect(signatures, "state"):
        yield Finding(
            "stateful-model",
            f"{subject} changes its state {description}, so a prediction can depend on earlier "
            f"requests. {consequence}",
            "Unless that is intended, pass the state as an input and return it as an output. "
            "Each TF Serving process has its own state, which a restart resets.",
            is_fault=False,
        )
    if description := _describe_effect(signatures, "side_effects"):
        yield Finding(
            "side-effect",
            f"{subject} has side effects {description}. {consequence}",
            "Unless they are intended, remove those operations and export again.",
            is_fault=False,
        )


def _describe_effect(signatures: Mapping[str, AnalyzedSignature], category: str) -> str | None:
    op_names = {name: getattr(value.effects, category) for name, value in signatures.items()}
    if not (names := [name for name in op_names if op_names[name]]):
        return None
    operation_names = set().union(*op_names.values())
    return f"({format_names(operation_names, 4)} in signature {format_names(names, 4)})"


def _has_complete_checkpoint(directory: Path, requirements: GraphRequirements) -> bool:
    shards = [path.name for path in directory.glob("variables/variables.data-*")]
    shard_counts = {int(match[1]) for name in shards if (match := re.search(r"-of-(\d+)$", name))}
    if (directory / "variables/variables.index").is_file():
        return bool(shard_counts) and len(shards) >= max(shard_counts)
    op_names = requirements.loaded_operations
    has_variables = not op_names.isdisjoint({"VarHandleOp", "VariableV2"})
    return not shards and not (has_variables and "RestoreV2" in op_names)  # frozen graphs pass
