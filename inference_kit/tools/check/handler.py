"""Checks the functions that the container calls in inference.py."""

import ast
from collections.abc import Iterator
from pathlib import Path

from inference_kit.tools.archive.script import parse_file, read_script
from inference_kit.tools.check.finding import Finding

_HANDLER_PAIR = ("input_handler", "output_handler")
_REST_COSTS = (
    "Tensors are converted to JSON text and back, and the script loses dynamic batching, the "
    "queue and timeout of the model call, float16 tensors, and error lines for rows that the "
    "model rejects."
)
_GRPC_HANDLER = (
    "For gRPC, add `def handler(data, context): return output_handler(ik.predict({}, context), "
    "context)`."
)


def check_handler(root: Path) -> Iterator[Finding]:
    try:
        tree = parse_file(root / "code/inference.py")
    except (SyntaxError, ValueError):
        return  # check_imports reports it
    names = read_script(root).names
    has_handler, has_pair = "handler" in names, names.issuperset(_HANDLER_PAIR)
    if not (has_handler or has_pair or "*" in names):
        hint = " model_fn and input_fn belong to other containers." if "model_fn" in names else ""
        yield Finding(
            "no-handler",
            "inference.py defines neither handler nor both input_handler and output_handler, so "
            f"the container exits.{hint}",
            "Define handler(data, context); `from inference_kit import handler` is enough.",
        )
    elif has_pair and not has_handler:
        yield _describe_rest_pair(tree)
    elif any(
        isinstance(node, ast.Attribute) and node.attr == "rest_uri" for node in ast.walk(tree)
    ):
        yield Finding(
            "joined-over-rest",
            f"inference.py calls TF Serving's REST API through context.rest_uri. {_REST_COSTS}",
            "Call `ik.predict(inputs, context)` instead, which uses gRPC and returns numpy arrays.",
            is_fault=False,
        )
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and not node.decorator_list:
            is_called = node.name == "handler" if has_handler else node.name in _HANDLER_PAIR
            count = len(node.args.posonlyargs + node.args.args)
            accepts_two = count - len(node.args.defaults) <= 2 and (count >= 2 or node.args.vararg)
            if is_called and not accepts_two:
                yield Finding(
                    "no-handler",
                    f"The container calls {node.name} with 2 arguments, and it takes {count}.",
                    f"Write def {node.name}(data, context).",
                )


def _describe_rest_pair(tree: ast.Module) -> Finding:
    problem = (
        "inference.py has no handler, so the container calls TF Serving's REST API between "
        f"input_handler and output_handler. {_REST_COSTS}"
    )
    if not _is_kit_function(tree, "input_handler"):
        fix = _GRPC_HANDLER.format("json.loads(input_handler(data, context))['instances']")
        fix += " Returning numpy arrays from input_handler also removes that JSON step."
    elif not _is_kit_function(tree, "output_handler"):
        fix = _GRPC_HANDLER.format("input_handler(data, context)")
    else:
        fix = "For gRPC, replace both with `from inference_kit import handler`."
    return Finding("joined-over-rest", problem, fix, is_fault=False)


def _is_kit_function(tree: ast.Module, name: str) -> bool:
    """Whether the last top-level binding of `name` is the kit's function of that name."""
    for node in reversed(tree.body):
        match node:
            case ast.FunctionDef() if node.name == name:
                return False
            case ast.ImportFrom() if name in (alias.asname or alias.name for alias in node.names):
                return node.module == "inference_kit"
            case ast.Assign([ast.Name(bound_name)], value) if bound_name == name:
                return ast.unparse(value) in (f"ik.{name}", f"inference_kit.{name}")
    return False
