"""Starts an archive's endpoint as the container would, and checks its predictions."""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from inference_kit.errors import UsageError, format_names
from inference_kit.tools.archive.sample import (
    Sample,
    build_sample_requests,
    convert_to_script_formats,
)
from inference_kit.tools.archive.script import read_script
from inference_kit.tools.check import direct
from inference_kit.tools.check.expectation import Expectation
from inference_kit.tools.check.finding import Finding
from inference_kit.tools.check.layout import find_served_directories, is_multi_model
from inference_kit.tools.check.live_types import CheckResult, LiveCheckOptions
from inference_kit.tools.check.load_time import check_load_time
from inference_kit.tools.check.prediction import check_prediction
from inference_kit.tools.check.reference import (
    Reference,
    compare_with_reference,
    compute_reference,
    read_reference,
)
from inference_kit.tools.environment import build_local_environment
from inference_kit.tools.local import docker, tfs
from inference_kit.tools.local.endpoint import run_endpoint
from inference_kit.tools.local.image_python import ImagePython, resolve_image_python
from inference_kit.tools.local.packages import find_unloadable_wheels
from inference_kit.tools.operations import list_operation_packages
from inference_kit.tools.targets import Target

_MISSING_OP_PATTERN = re.compile("Op type not registered|Unable to find OpDef|No op named")
_INSTALL_HINT = "Run `pip install 'inference-kit[local]'`."


def check_endpoint(
    root: Path,
    target: Target,
    env: Mapping[str, str],
    options: LiveCheckOptions,
    note: Callable[[str], object],
) -> CheckResult:
    """Run the archive unpacked at `root`. If this machine cannot, the result has `skip_reason`."""
    if options.docker and (problem := docker.find_engine_error()):
        raise UsageError(f"--docker cannot be used: {problem}. Start Docker, or omit the flag.")
    samples = list(build_sample_requests(root, env, options.sample))
    reference = (
        compute_reference(options.reference, samples[0], note) if options.reference else None
    )
    send_samples = partial(_send_samples, root, target, env, options, samples, reference)
    if options.docker:
        return send_samples(None, embedded=False)
    try:
        server_name, _ = tfs.select_server_command({}, embedded=False)
    except ModuleNotFoundError:
        return _skip_prediction(f"there is no model server. {_INSTALL_HINT}", options)
    python = resolve_image_python(target, note)
    if not python.has_image_packages and not all(map(find_spec, ("falcon", "gevent", "gunicorn"))):
        return _skip_prediction(f"{python.differences[0]} {_INSTALL_HINT}", options)
    result = send_samples(python, embedded=False)
    if _has_missing_op(result) and (packages := _list_extra_packages(root)):
        if server_name != "embedded" and find_spec("tensorflow_serving"):
            result = send_samples(python, embedded=True)
        if _has_missing_op(result):
            reason = (
                f"the model uses operations of {format_names(packages)}, which AWS's image has "
                "and the local model server lacks. Install tensorflow-text or ydf-tf, or use "
                "--docker."
            )
            return _skip_prediction(reason, options)
    missing_modules = re.findall(r"No module named \\?'(\w+)", _join_fault_messages(result))
    if not python.has_image_packages and (modules := target.modules.keys() & missing_modules):
        reason = f"the script needs {format_names(modules)}, which the image has. "
        reason += python.differences[0]
        return _skip_prediction(reason, options)
    return result


def _send_samples(
    root: Path,
    target: Target,
    user_variables: Mapping[str, str],
    options: LiveCheckOptions,
    samples: list[Sample],
    user_reference: Reference | None,
    python: ImagePython | None,
    embedded: bool,
) -> CheckResult:
    """Start the endpoint, in Docker if `python` is None, and send each sample."""
    expectation = Expectation(options.expect, options.tolerance) if options.expect else None
    if expectation and not samples[0].file:
        raise UsageError("--expect is the response to a request. Pass that as --sample FILE.")
    env = build_local_environment(
        user_variables, root=root, multi_model=is_multi_model(user_variables)
    )
    env.pop("SAGEMAKER_MULTI_MODEL", None)  # the static rules cover it
    script = read_script(root)
    result = CheckResult(skipped_checks=_list_skipped_checks(root, python) if python else [])
    with ExitStack() as stack:
        call_model = None
        if options.compare and not expectation:
            pool = stack.enter_context(direct.create_worker(not script.has_custom_request_schema))
            call_model = partial(direct.call_model, pool)
        try:
            if python is None:
                image = options.docker_image or docker.get_image_uri(target)
                url = stack.enter_context(docker.run_container(root, image, env=env)).url
            else:
                endpoint = stack.enter_context(
                    run_endpoint(
                        root,
                        0,
                        env,
                        python=python.path,
                        strict=not python.has_image_packages,
                        read_only=True,
                        embedded=embedded,
                    )
                )
                url, server = endpoint.url, endpoint.servers[0]
                result.findings += check_load_time(server.load_seconds, target, user_variables)
                if server.implementation == "embedded":
                    result.skipped_checks.append(
                        "TF Serving itself, and its warm-up: the embedded server ran the model."
                    )
        except UsageError as error:
            fix = "Correct that error; `inference-kit serve` shows the complete log."
            finding = Finding("does-not-start", f"The endpoint did not start. {error}", fix)
            return CheckResult([finding], skipped_checks=result.skipped_checks)
        for sample in samples:
            variants = [sample, *convert_to_script_formats(sample, root)]
            prediction = check_prediction(url, variants, script, expectation, call_model)
            reference = user_reference or read_reference(sample.version_directory)
            if reference and call_model and prediction.has_response and not prediction.finding:
                prediction = compare_with_reference(prediction, url, sample, script, reference)
            if prediction.finding:
                result.findings.append(prediction.finding)
            if prediction.skipped_check and prediction.skipped_check not in result.skipped_checks:
                result.skipped_checks.append(prediction.skipped_check)
            if prediction.has_response and not (prediction.finding and prediction.finding.is_fault):
                result.predictions.append(prediction)
    return result


def _list_skipped_checks(root: Path, python: ImagePython) -> list[str]:
    skipped_checks = list(python.differences)
    if wheels := find_unloadable_wheels(root / "code/lib", python.path):
        skipped_checks.append(
            f"The archive's binaries of {format_names(wheels, 8)}: they cannot be loaded on this "
            "machine, so local builds of the same versions were used."
        )
    return skipped_checks


def _list_extra_packages(root: Path) -> set[str]:
    directories = find_served_directories(root)
    return {name for directory in directories for name in list_operation_packages(directory)}


def _has_missing_op(result: CheckResult) -> bool:
    return bool(_MISSING_OP_PATTERN.search(_join_fault_messages(result)))


def _join_fault_messages(result: CheckResult) -> str:
    return " ".join(finding.problem for finding in result.findings if finding.is_fault)


def _skip_prediction(reason: str, options: LiveCheckOptions) -> CheckResult:
    if options.sample or options.expect or options.reference:  # a requested check must not pass
        raise UsageError(f"The sample cannot be sent: {reason}")
    return CheckResult(skip_reason=reason)
