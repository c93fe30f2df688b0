"""Loads the bytecode of Keras Lambda layers, which is valid only for the Python that wrote it."""

import base64
import builtins
import dis
import marshal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

from inference_kit.errors import UsageError, format_names

_CURRENT_VERSION = "{}.{}".format(*sys.version_info)
# Keras does not record the Python version. Since 3.11, a function starts with RESUME 0.
_VERSION_BY_RESUME = {b"\x97\0": "3.12", b"\x95\0": "3.13", b"\x80\0": "3.14"}
# The neighbouring version that has the same RESUME opcode, but other inline caches.
_VERSION_WITH_SAME_RESUME = {"3.12": "3.11", "3.14": "3.15 or newer"}
_BYTECODE_OFFSET = 21  # in a marshalled code object: a type byte, then five integers


class PythonVersionError(UsageError):
    def __init__(self, version: str) -> None:
        super().__init__(
            f"A Lambda layer contains bytecode of Python {version}, and the exporter runs on 3.12 "
            "to 3.14. Load the model with the Python that saved it, call "
            'model.export("export/1"), or model.save("export/1") in Keras 2, and package that '
            "directory."
        )
        self.version = version


def wrap_function_loader(
    load_function: Callable[..., Any], global_variables: Mapping[str, Any]
) -> Callable[..., Any]:
    """Return Keras's `func_load`, with validated bytecode and `global_variables` as its globals."""

    def load_validated_function(
        code: Any, defaults: Any = None, closure: Any = None, globs: Any = None
    ) -> Any:
        code_object = load_code_object(code if isinstance(code, str) else code[0])
        if missing := set(_find_global_names(code_object)) - {*global_variables, *vars(builtins)}:
            raise UsageError(
                f"A Lambda layer reads global variables that are not saved with the model: "
                f"{format_names(sorted(missing))}. Define them in a file, and pass "
                "--custom-objects FILE."
            )
        return load_function(code, defaults, closure, dict(global_variables))

    return load_validated_function


def load_code_object(encoded: str) -> CodeType:
    """Unmarshal base64 text. Raise PythonVersionError if this Python cannot execute it."""
    data = base64.b64decode(encoded)
    start = _BYTECODE_OFFSET + 5  # a type byte and a length
    bytecode = data[start : start + int.from_bytes(data[start - 4 : start], "little")]
    has_bytecode = data[_BYTECODE_OFFSET] & 0x7F == ord("s")
    instructions = [bytecode[index : index + 2] for index in range(0, len(bytecode), 2)]
    version = next(filter(None, map(_VERSION_BY_RESUME.get, instructions)), None)
    if not (has_bytecode and version):
        raise PythonVersionError("3.10 or older")
    if version != _CURRENT_VERSION:
        raise PythonVersionError(version)
    code_object: CodeType = marshal.loads(data)
    with suppress(IndexError):  # from disassembling an invalid operand
        names = {instruction.opname for instruction in dis.get_instructions(code_object)}
        # co_code clears the positions where this Python expects inline caches.
        if code_object.co_code == bytecode and names <= dis.opmap.keys() - {"CACHE"}:
            return code_object
    raise PythonVersionError(_VERSION_WITH_SAME_RESUME.get(version, "of an unknown version"))


def _find_global_names(code_object: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code_object):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code_object.co_consts:
        if isinstance(constant, CodeType):
            yield from _find_global_names(constant)
