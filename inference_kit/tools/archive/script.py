"""Static analysis of an archive's inference.py: its global names, imports and kit options."""

import ast
import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inference_kit.tools.dependencies import kit

_FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
_FALSE_CONDITIONS = {"TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'"}
_TYPE_PATTERN = re.compile(r"(?:np\.|numpy\.)?(str|bytes|bool|(?:u?int|float)\d*)_?")


@dataclass(frozen=True)
class Import:
    module: str  # dotted; `from a import b` gives a.b
    line: int
    is_unconditional: bool  # False inside a function or a branch, which may never run


@dataclass(frozen=True)
class Script:
    names: set[str] = field(default_factory=set)  # includes "*" after a star import
    modules: set[str] = field(default_factory=set)  # the imported top-level packages
    # Keyword arguments of calls to the kit: their literal value, or None if it is computed.
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def uses_kit(self) -> bool:
        return kit.NAME in self.modules

    @property
    def has_custom_request_schema(self) -> bool:
        """Whether the request schema differs from the model's inputs."""
        return "request_inputs" in self.options or bool(self.options.get("separate_pictures"))

    @property
    def has_kit_handler(self) -> bool:
        return self.uses_kit and "handler" in self.names


def parse_file(path: Path) -> ast.Module:
    return ast.parse(path.read_bytes(), path.name)


def read_script(root: Path) -> Script:
    """Analyze root/code/inference.py. Return an empty Script if it is missing or invalid."""
    try:
        tree = parse_file(root / "code/inference.py")
    except (OSError, SyntaxError, ValueError):
        return Script()
    modules = {statement.module.split(".")[0] for statement in find_imports(tree)}
    options = _extract_options(tree) if kit.NAME in modules else {}
    return Script(set(_find_global_names(tree)), modules, options)


def parse_script_modules(code: Path) -> Iterator[ast.Module]:
    """Yield inference.py and the modules in `code` that it imports, omitting invalid ones."""
    paths = [code / "inference.py"]
    for path in paths:  # grows during the iteration
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            yield (tree := parse_file(path))
            for statement in find_imports(tree, ".".join(path.relative_to(code).parts[:-1])):
                paths += [
                    file for file in find_user_modules(code, statement.module) if file not in paths
                ]


def collect_string_literals(code: Path) -> set[str]:
    """Return the string literals of inference.py and of the modules in `code` that it imports."""
    nodes = (node for tree in parse_script_modules(code) for node in ast.walk(tree))
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    return {value for value in constants if isinstance(value, str)}


def find_user_modules(code: Path, module: str) -> list[Path]:
    """Return the user's files that run when `module` is imported."""
    parts = module.split(".")
    if parts[0] in ("", kit.NAME):
        return []
    names = (".".join(parts[: depth + 1]) for depth in range(len(parts)))
    return [path for name in names if (path := find_module_file(code, name))]


def find_module_file(directory: Path, module: str) -> Path | None:
    base = directory.joinpath(*module.split("."))
    candidates = (base / "__init__.py", base.with_name(f"{base.name}.py"))
    return next((path for path in candidates if path.is_file()), None)


def find_imports(
    node: ast.AST, package: str = "", is_unconditional: bool = True
) -> Iterator[Import]:
    """Yield the imports under `node`, except those inside `try: ... except ImportError`."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Import):
        yield from (Import(alias.name, node.lineno, is_unconditional) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        parent_package = [package.rsplit(".", node.level - 1)[0]] if node.level else []
        for alias in node.names:
            parts = [*parent_package, *filter(None, [node.module, alias.name])]
            yield Import(".".join(parts), node.lineno, is_unconditional)
    elif isinstance(node, ast.If) and ast.unparse(node.test) in _FALSE_CONDITIONS:
        children = list(node.orelse)
    elif isinstance(node, ast.Try) and any(map(_catches_import_error, node.handlers)):
        children = [*node.handlers, *node.finalbody]
    is_unconditional &= not isinstance(node, (*_FUNCTION_NODES, ast.If, ast.ExceptHandler))
    for child in children:
        if not isinstance(child, ast.expr):
            yield from find_imports(child, package, is_unconditional)


def _catches_import_error(handler: ast.ExceptHandler) -> bool:
    nodes = ast.walk(handler.type) if handler.type else [ast.Name("Exception")]
    return any(isinstance(node, ast.Name) and node.id in _IMPORT_ERRORS for node in nodes)


def _find_global_names(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield child.name
        elif isinstance(child, ast.alias):
            yield child.asname or child.name
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id
        elif isinstance(child, ast.If) and ast.unparse(child.test) in _FALSE_CONDITIONS:
            yield from _find_global_names(ast.Module(child.orelse, []))
        elif not isinstance(child, _FUNCTION_NODES):
            yield from _find_global_names(child)


def _extract_options(tree: ast.Module) -> dict[str, Any]:
    constants = {
        ast.unparse(target): node.value
        for node in tree.body
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
    }
    calls: dict[str, list[ast.Call]] = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            calls[ast.unparse(node.func).rpartition(".")[2]].append(node)
    # If a script calls predict() more than once, no single call describes the endpoint.
    predict_calls = calls["predict"] if len(calls["predict"]) == 1 else []
    options: dict[str, Any] = {}
    for call in calls["make_handler"]:
        options |= dict.fromkeys(("preprocess", "postprocess")[: len(call.args)])
    for call in [*predict_calls, *calls["input_handler"], *calls["make_handler"]]:
        options |= _evaluate_keywords(call, constants)
    return options


def _evaluate_keywords(call: ast.Call, constants: Mapping[str, ast.expr]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for keyword in call.keywords:
        value = _evaluate_expression(keyword.value, constants)
        if keyword.arg:
            values[keyword.arg] = value
        elif isinstance(value, dict):  # **options
            values |= value
    return values


def _evaluate_expression(node: ast.expr, constants: Mapping[str, ast.expr]) -> Any:
    """Return the value of a literal or a module constant, or None if it is computed.

    A type evaluates to its name: `str` gives "str", and `np.float32` gives "float32".
    """
    text = ast.unparse(node)
    if text in constants:
        other_constants = {name: value for name, value in constants.items() if name != text}
        return _evaluate_expression(constants[text], other_constants)
    if match := _TYPE_PATTERN.fullmatch(text):
        return match[1]
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict":
        return _evaluate_keywords(node, constants)
    if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
        keys = [ast.literal_eval(key) for key in node.keys if key]
        return {
            key: _evaluate_expression(value, constants)
            for key, value in zip(keys, node.values, strict=True)
            if not ast.unparse(value).endswith(" | None")  # an optional input, which samples omit
        }
    if isinstance(node, ast.Tuple):
        return tuple(_evaluate_expression(element, constants) for element in node.elts)
    with contextlib.suppress(ValueError, TypeError):
        return ast.literal_eval(node)
    return None
