"""The entry point through which `environments.run` calls a function in this package."""

import json
from importlib import import_module
from pathlib import Path

from inference_kit.errors import UsageError


def main(qualified_name: str, arguments_json: str, result_path: str) -> None:
    module_name, _, function_name = qualified_name.partition(".")
    try:
        function = getattr(import_module(f"{__package__}.{module_name}"), function_name)
        outcome = {"result": function(**json.loads(arguments_json))}
    except UsageError as error:
        outcome = {"error": str(error)}
    Path(result_path).write_text(json.dumps(outcome), encoding="utf-8")
