"""`inference-kit serve`: the endpoint on 127.0.0.1."""

import argparse
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from inference_kit.errors import UsageError
from inference_kit.tools.commands.flags import add_env_argument
from inference_kit.tools.commands.script_flags import (
    MODEL_HELP,
    add_arch_argument,
    add_script_arguments,
    build_script_settings,
)


def configure(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("model", type=Path, metavar="MODEL", help=MODEL_HELP)
    flag("--port", type=int, default=8080, help="the port; 0 selects a free one (default: 8080)")
    add_env_argument(parser)
    flag(
        "--reload",
        action="store_true",
        help="restart the script when a file in its directory changes",
    )
    flag("--multi-model", action="store_true", help="MODEL is a directory of archives")
    flag("--embedded", action="store_true", help="do not use tensorflow_model_server")
    flag("--docker", action="store_true", help="run in AWS's image")
    flag("--image", help="with --docker: a version such as 2.19, or any image's name")
    add_arch_argument(parser)
    add_script_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.docker and (args.reload or args.multi_model or args.embedded):
        raise UsageError("--reload, --multi-model and --embedded work only without --docker.")
    if (args.image or args.arch) and not args.docker:
        raise UsageError("--image and --arch select the image for --docker. Add --docker.")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        serve = _serve_in_docker if args.docker else _serve_locally
        serve(args, stack)
    return 0


def _serve_locally(args: argparse.Namespace, stack: ExitStack) -> None:
    import os

    from inference_kit.tools import targets
    from inference_kit.tools.archive.staging import stage_model
    from inference_kit.tools.codegen.settings import ScriptSettings
    from inference_kit.tools.environment import build_local_environment
    from inference_kit.tools.local.endpoint import run_endpoint
    from inference_kit.tools.local.image_python import resolve_image_python
    from inference_kit.tools.local.processes import run_at_exit

    settings = build_script_settings(args)
    watched = settings.code or args.model / "code"
    if args.reload and not watched.is_dir():
        raise UsageError(
            "--reload watches the script's directory, and MODEL has none. Pass it as --code DIR; "
            "`inference-kit generate` writes one."
        )
    if args.multi_model and not (args.model.is_dir() and settings == ScriptSettings()):
        raise UsageError("--multi-model expects a directory of archives, each with its own script.")

    def stage_root(resources: ExitStack) -> Path:
        if args.multi_model:
            return Path(args.model)
        root = resources.enter_context(stage_model(args.model, settings, note=_print_message))
        resources.enter_context(run_at_exit('rm -rf -- "$1"', str(root)))
        return root

    last_times = _get_modification_times(watched)
    root = stage_root(stack)
    env = build_local_environment({}, root=root, multi_model=args.multi_model)
    # Precedence: --env, then the shell's environment, then the kit's defaults.
    env |= {name: os.environ[name] for name in env if name in os.environ} | dict(args.env)
    if args.multi_model:
        env["SAGEMAKER_MULTI_MODEL"] = "true"
    # A script staged here relies on this machine's packages; an archive must bundle its own.
    as_packaged = args.multi_model or (args.model.is_file() and _has_own_code(root))
    python, strict, details = sys.executable, False, []
    if as_packaged:
        interpreter = resolve_image_python(
            targets.read_archive_target(root) or targets.get_target(), _print_message
        )
        python, strict = interpreter.path, not interpreter.has_image_packages
        details = [
            f"Python: {interpreter.version}, with the image's packages"
        ] * interpreter.has_image_packages
        details += [f"not emulated: {gap}" for gap in interpreter.differences]
    endpoint = stack.enter_context(
        run_endpoint(
            root,
            args.port,
            env,
            python=python,
            strict=strict,
            embedded=args.embedded,
            stream_logs=True,
        )
    )
    _print_url("\n".join([endpoint.description, *details]), endpoint.url)
    current = stack.enter_context(ExitStack())

    def reload_script() -> None:
        nonlocal last_times
        if not args.reload or (current_times := _get_modification_times(watched)) == last_times:
            return
        last_times = current_times
        try:
            with ExitStack() as new_stack:
                endpoint.load_script(stage_root(new_stack))
                current.close()
                current.push(new_stack.pop_all())
            _print_message("Reloaded.")
        except (UsageError, OSError) as error:
            _print_message(f"Not reloaded; the previous script is still serving. {error}")

    _poll_forever(reload_script)


def _serve_in_docker(args: argparse.Namespace, stack: ExitStack) -> None:
    from inference_kit.tools import targets
    from inference_kit.tools.archive.staging import stage_model
    from inference_kit.tools.environment import build_local_environment
    from inference_kit.tools.local import docker

    version, own_image = targets.parse_image_argument(args.image)
    requested_target = targets.get_target(version, args.arch or "x86")
    root = stack.enter_context(
        stage_model(args.model, build_script_settings(args), requested_target, _print_message)
    )
    target = targets.resolve_target(version, args.arch, targets.read_archive_target(root))
    image = own_image or docker.get_image_uri(target)
    env = build_local_environment(dict(args.env), root=root)
    container = stack.enter_context(
        docker.run_container(root, image, args.port, env, stream_logs=True)
    )
    _print_url(container.description, container.url)

    def check_container() -> None:
        if not container.is_alive:
            raise UsageError("The container stopped. See its log above.")

    _poll_forever(check_container)


def _has_own_code(root: Path) -> bool:
    """Return whether the archive runs unchanged. Otherwise the original is beside `root`."""
    return not root.with_name("unpacked").exists()


def _get_modification_times(directory: Path) -> dict[Path, int]:
    times = {}
    for path in directory.rglob("*"):
        with suppress(OSError):  # an editor may replace a file during the scan
            if path.is_file() and not path.name.startswith(".") and path.suffix != ".pyc":
                times[path] = path.stat().st_mtime_ns
    return times


def _poll_forever(step: Callable[[], None]) -> None:
    while True:
        time.sleep(0.3)
        step()


def _print_url(description: str, url: str) -> None:
    _print_message(description)
    print(f"Serving on {url}", flush=True)


def _print_message(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
