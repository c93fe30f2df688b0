"""Installs the packages that an image lacks, from wheels for that image, on any machine.

Unlike pip, uv evaluates environment markers for the target and not for this machine.
"""

import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from inference_kit.errors import UsageError
from inference_kit.tools import targets
from inference_kit.tools.dependencies import installed, requirements, uv
from inference_kit.tools.files import read_text
from inference_kit.tools.targets import Target


def install_wheels(
    code: Path | None,
    requirement_lines: Sequence[str],
    target: Target | None,
    lib: Path,
    note: Callable[[str], object],
    replaced: Collection[str] = (),
) -> None:
    """Install `requirement_lines` and code/requirements.txt into `lib`, at the latest versions.

    Packages that `target` has are omitted, as are those in code/lib except the `replaced` ones.
    With no `target`, the current interpreter takes its role.
    """
    user_file = code / requirements.FILE if code and (code / requirements.FILE).is_file() else None
    user_lines = requirements.split_lines(read_text(user_file)) if user_file else []
    vendored = installed.read_versions(code / "lib") if code else {}
    vendored = {name: version for name, version in vendored.items() if name not in replaced}
    if target is None:
        local = installed.read_versions()
        all_lines = [*requirement_lines, *user_lines]
        if all(requirements.is_satisfied(line, local | vendored) for line in all_lines):
            return
        provided = {
            name: f"=={local[name]}" for name in targets.get_target().packages if name in local
        }
    else:
        provided = dict(target.packages)
        for name in requirements.get_names(user_lines):
            if name in provided and not provided[name].startswith("=="):
                note(f"requirements.txt lists {name}: the image's copy is used, of any version.")
    provided |= {name: f"=={version}" for name, version in vendored.items()}
    with tempfile.TemporaryDirectory(prefix="inference-kit-") as directory:
        _Installer(Path(directory), user_file, target).install_missing(
            requirement_lines, provided, lib
        )
    _remove_console_scripts(lib)
    if target and (
        wheel := next(
            installed.find_incompatible_wheels(lib, installed.get_image_tags(target)), None
        )
    ):
        name, version, tag = wheel
        raise UsageError(
            f"{name} {version} has no wheel for {target}, and the local build ({tag}) may not "
            "load there. Choose a version that has one, or put the path of a manylinux wheel in "
            "requirements.txt."
        )


class _Installer:
    def __init__(self, directory: Path, user_file: Path | None, target: Target | None) -> None:
        self.directory, self.user_file, self.target = directory, user_file, target
        self.flags = ["--python", sys.executable, "--no-python-downloads"]
        if target:
            platform = f"{target.machine}-manylinux_2_{target.glibc_minor}"
            self.flags += ["--python-version", target.python, "--python-platform", platform]

    def install_missing(self, lines: Sequence[str], provided: Mapping[str, str], lib: Path) -> None:
        lock_file = self.directory / "lock.txt"
        input_files = [self._write_file("kit", lines)]
        excluded = ["inference-kit"]
        flag_sets = [["--only-binary", ":all:"]]
        if self.user_file:
            input_files.append(self.user_file.resolve())
            # A pure Python package that has no wheel can be built on any machine.
            flag_sets.append([f"--only-binary={name}" for name in requirements.get_names(lines)])
        else:  # tokenizers needs it only for from_pretrained, which generated scripts never call
            excluded.append("huggingface-hub")
        constraints = [name + specifier for name, specifier in provided.items()]
        flags = self._run_uv(
            [
                "compile",
                *input_files,
                *("--output-file", lock_file),
                *("--constraints", self._write_file("image", constraints)),
                *("--excludes", self._write_file("excluded", excluded)),
                *("--no-annotate", "--no-header", "--emit-index-url", "--emit-find-links"),
            ],
            flag_sets,
        )
        missing_lines = [
            self._resolve_find_links(line)
            for line in lock_file.read_text(encoding="utf-8").splitlines()
            if provided.keys().isdisjoint(requirements.get_names([line]))
        ]
        missing_file = self._write_file("missing", missing_lines)
        flags = [*flags, "--no-deps", "--no-installer-metadata"]
        self._run_uv(["install", "--requirements", missing_file, "--target", lib], [flags])

    def _resolve_find_links(self, line: str) -> str:
        """Make a --find-links directory absolute: it is relative to the user's requirements.txt."""
        option, _, location = line.partition(" ")
        if self.user_file and option == "--find-links" and "://" not in location:
            return f"{option} {(self.user_file.parent / location).resolve().as_uri()}"
        return line

    def _write_file(self, name: str, lines: Sequence[str]) -> Path:
        path = self.directory / f"{name}.txt"
        path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return path

    def _run_uv(self, arguments: Sequence[str | Path], flag_sets: Sequence[list[str]]) -> list[str]:
        """Run `uv pip` with each flag set, online and then offline. Return the first that works."""
        offline_sets = [[*flags, "--offline"] for flags in flag_sets if "--offline" not in flags]
        directory = self.user_file.parent if self.user_file else self.directory
        errors = []
        for flags in [*flag_sets, *offline_sets]:
            process = uv.run_command(["pip", *arguments, *self.flags, *flags], directory)
            if process.returncode == 0:
                return flags
            errors.append(process.stderr.strip())
        raise UsageError(
            f"Cannot fetch wheels for {self.target or 'this Python'}:\n{errors[0]}\n"
            "The image's packages are never replaced, so a requirement must allow their versions. "
            "Relax it, or choose another --image. If no index responded, check the network."
        )


def _remove_console_scripts(lib: Path) -> None:
    """They contain this machine's interpreter path, which would make archives irreproducible."""
    shutil.rmtree(lib / "bin", ignore_errors=True)
    shutil.rmtree(lib / "Scripts", ignore_errors=True)
    (lib / ".lock").unlink(missing_ok=True)
    for record in lib.glob("*.dist-info/RECORD"):
        lines = record.read_bytes().splitlines(keepends=True)
        record.unlink()  # it may be a hard link into uv's cache
        record.write_bytes(
            b"".join(line for line in lines if not re.match(rb"(\.\./)*(bin|Scripts)/", line))
        )
