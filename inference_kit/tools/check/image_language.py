"""The grammar and standard library of an image's Python, independent of the running Python."""

import ast
from configparser import ConfigParser
from functools import cache
from pathlib import Path

from inference_kit.tools.targets import Target

# standard_library.ini describes Python 3.12. Images before 2.19 have Python 3.10.
_ONLY_IN_3_10 = {"asynchat", "asyncore", "binhex", "distutils", "imp", "smtpd"}
_ONLY_IN_3_12 = {"tomllib"}


def parse_for_image(path: Path, target: Target) -> ast.Module:
    """Parse `path`. Raise SyntaxError or ValueError if the Python of `target` would reject it."""
    minor_version = int(target.python.split(".")[1])
    tree = ast.parse(path.read_bytes(), path.name, feature_version=(3, minor_version))
    for node in ast.walk(tree):
        if feature := _find_python_3_15_feature(node):
            line_number = getattr(node, "lineno", 1)
            raise SyntaxError(f"{feature} requires Python 3.15", (path.name, line_number, 1, ""))
    compile(tree, path.name, "exec", dont_inherit=True)  # such as `return` outside a function
    return tree


def is_in_standard_library(dotted_name: str, target: Target) -> bool:
    """Whether a module, or a name imported from one, is in the standard library of `target`."""
    modules, added_later = _read_standard_library()
    if target.python == "3.10":
        modules = (modules | _ONLY_IN_3_10) - _ONLY_IN_3_12
    parts = dotted_name.split(".")
    return parts[0] in modules and ".".join(parts[:2]) not in added_later


def _find_python_3_15_feature(node: ast.AST) -> str | None:
    """Python 3.15 parses these whatever `feature_version` is."""
    match node:
        case ast.Import() | ast.ImportFrom() if getattr(node, "is_lazy", False):
            return "a lazy import"
        case ast.ListComp(ast.Starred()) | ast.SetComp(ast.Starred()) | ast.DictComp(_, None):
            return "unpacking in a comprehension"
        case ast.GeneratorExp(ast.Starred()):
            return "unpacking in a generator expression"
        case ast.MatchValue(ast.UnaryOp(ast.UAdd())):
            return "unary plus in a pattern"
    return None


@cache
def _read_standard_library() -> tuple[set[str], set[str]]:
    table = ConfigParser()
    table.read(Path(__file__).with_name("standard_library.ini"), encoding="utf-8")
    return set(table["3.12"]["modules"].split()), set(table["3.12"]["added_later"].split())
