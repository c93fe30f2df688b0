"""The files of an archive with no script, whose requests nginx forwards to TF Serving."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from inference_kit.codecs import tfrecord
from inference_kit.errors import KitError, UsageError
from inference_kit.tensors.protos import wire
from inference_kit.tfs.saved_model.layout import find_models
from inference_kit.tfs.saved_model.reader import read_signatures
from inference_kit.tools.archive import includes, screening, sources
from inference_kit.tools.archive.contents import write_manifest
from inference_kit.tools.archive.model_files import filter_assets, list_served_files
from inference_kit.tools.archive.sample import generate_sample_inputs
from inference_kit.tools.archive.script import Script
from inference_kit.tools.codegen.settings import ScriptSettings
from inference_kit.tools.export.environments import NoteCallback
from inference_kit.tools.files import Files, stage_files
from inference_kit.tools.targets import NO_SCRIPT_MANIFEST, Target

WARM_UP_FILE = "assets.extra/tf_serving_warmup_requests"
_PREDICT_LOG_FIELD, _REQUEST_FIELD = 6, 1  # of PredictionLog and PredictLog


def collect_model_files(
    source: sources.Source,
    settings: ScriptSettings,
    target: Target,
    work_directory: Path,
    note: NoteCallback,
) -> Files:
    """Return the models' files, with warm-up requests that TF Serving runs while loading."""
    if replace(settings, include=()) != ScriptSettings():
        raise UsageError("--no-script excludes the flags that configure a script, such as --code.")
    if source.code:
        note("The script is omitted: callers get the model's outputs as JSON.")
    files = list_served_files(source)
    included = includes.resolve_patterns(settings.include, source, None)
    if any(path not in files.values() for path in included):
        raise UsageError("With --no-script, nothing reads additional files. Remove --include.")
    reasons = screening.find_sensitive_files(filter_assets(files), None, included)
    screening.reject_files(reasons, [source.root])
    stage_files(files, root := work_directory / "models" / "model")
    try:
        for directory, requests in _generate_warm_up_requests(root):
            records = (
                wire.encode_field(_PREDICT_LOG_FIELD, wire.encode_field(_REQUEST_FIELD, request))
                for request in requests
            )
            (path := directory / WARM_UP_FILE).parent.mkdir(exist_ok=True)
            path.write_bytes(tfrecord.write_records(records))
            files[path.relative_to(root).as_posix()] = path
    except UsageError as error:
        note(f"The first request will be slow: no warm-up request could be validated. {error}")
    return files | {NO_SCRIPT_MANIFEST: write_manifest(target, work_directory)}


def _generate_warm_up_requests(root: Path) -> Iterator[tuple[Path, list[bytes]]]:
    """Yield only requests that succeed locally: a failing one stops the model from loading."""
    from inference_kit.tools.local.probes import Probe
    from inference_kit.tools.local.tfs import serve_models

    versions = [
        (model, directory)
        for model, directories in find_models(root).items()
        for directory in directories.values()
        if not (directory / WARM_UP_FILE).exists()
    ]
    if not versions:
        return
    with serve_models(root) as server:
        for model, directory in versions:
            requests = []
            for signature in read_signatures(directory).values():
                with suppress(KitError):
                    inputs, _ = generate_sample_inputs(directory, signature, Script(), 1)
                    probe = Probe(model, directory, signature, inputs)
                    if signature.is_stateless:
                        probe.fetch_outputs(server.grpc_port)
                        requests.append(probe.serialize_request())
            if requests:
                yield directory, requests
