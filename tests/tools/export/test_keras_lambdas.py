"""Bytecode of Lambda layers is executed only by the Python version that wrote it."""

import base64
import marshal
from types import FunctionType

import pytest

from inference_kit.errors import UsageError
from inference_kit.tools.dependencies.interpreters import CURRENT_VERSION
from inference_kit.tools.export.programs import keras_lambdas

# `lambda x: abs(x) / 2 - 1`, marshalled by each Python version.
BYTECODE = {
    "3.7": (
        "4wEAAAAAAAAAAQAAAAIAAABDAAAAcxAAAAB0AHwAgwFkARsAZAIYAFMAKQNO6QIAAADpAQAAACkB2gNhYnMpAdoB"
        "eKkAcgUAAADaAWbaCDxsYW1iZGE+AQAAAPMAAAAA"
    ),
    "3.10": (
        "4wEAAAAAAAAAAAAAAAEAAAACAAAAQwAAAHMQAAAAdAB8AIMBZAEbAGQCGABTACkDTukCAAAA6QEAAAApAdoDYWJz"
        "KQHaAXipAHIFAAAA2gFm2gg8bGFtYmRhPgEAAABzAgAAABAA"
    ),
    "3.11": (
        "4wEAAAAAAAAAAAAAAAMAAAADAAAA8ywAAACXAHQBAAAAAAAAAAAAAHwApgEAAKsBAAAAAAAAAABkAXoLAABkAnoK"
        "AABTACkDTukCAAAA6QEAAAApAdoDYWJzKQHaAXhzAQAAACDaAWb6CDxsYW1iZGE+cgcAAAABAAAAcxQAAACAAI0j"
        "iGGJJowmkDGJKpBxiS6AAPMAAAAA"
    ),
    "3.12": (
        "4wEAAAAAAAAAAAAAAAMAAAADAAAA8yQAAACXAHQBAAAAAAAAAAB8AKsBAAAAAAAAZAF6CwAAZAJ6CgAAUwApA07p"
        "AgAAAOkBAAAAKQHaA2FicykB2gF4cwEAAAAg2gFm+gg8bGFtYmRhPnIHAAAAAQAAAHMSAAAAgACMI4hhiyaQMYkq"
        "kHGJLoAA8wAAAAA="
    ),
    "3.13": (
        "4wEAAAAAAAAAAAAAAAMAAAADAAAA8yQAAACVAFsBAAAAAAAAAABVADUBAAAAAAAAUwEtCwAAUwItCgAAJAApA07p"
        "AgAAAOkBAAAAKQHaA2FicykB2gF4cwEAAAAg2gFm2gg8bGFtYmRhPnIHAAAAAQAAAHMQAAAAgACMI4hhiyaQMYkq"
        "kHGKLvMAAAAA"
    ),
    "3.14": (
        "4wEAAAAAAAAAAAAAAAMAAAADAAAA8zQAAACAAFwBAAAAAAAAAABWADQBAAAAAAAAXgIsCwAAAAAAAAAAAABeASwK"
        "AAAAAAAAAAAAACMAKQHpAgAAACkB2gNhYnMpAdoBeHMBAAAAJtoBZtoIPGxhbWJkYT5yBgAAAAEAAABzEAAAAIAA"
        "jCOIYYsmkDGNKpBxji7zAAAAAA=="
    ),
    "3.15": (
        "4wEAAAAAAAAAAAAAAAMAAAADAAAA8zYAAACAAAAAWwEAAAAAAAAAAFUAMgEAAAAAAABdAioLAAAAAAAAAAAAAF0B"
        "KgoAAAAAAAAAAAAAIQApAekCAAAAKQHaA2FicykB2gF4cwEAAAAm2gFm2gg8bGFtYmRhPnIGAAAAAQAAAHMQAAAA"
        "gQCMI4hhiyaQMY0qkHGOLvMAAAAA"
    ),
}
SCALE = 3


@pytest.mark.parametrize("version", BYTECODE)
def test_bytecode_of_another_python_is_rejected_with_its_version(version):
    if version == CURRENT_VERSION:
        assert FunctionType(keras_lambdas.load_code_object(BYTECODE[version]), {})(-4) == 1
        return
    with pytest.raises(keras_lambdas.PythonVersionError, match=r"model\.export") as raised:
        keras_lambdas.load_code_object(BYTECODE[version])
    # 3.11 and 3.15 are first attributed to 3.12 and 3.14, whose exporters then reject them.
    expected = {
        "3.7": "3.10 or older",
        "3.10": "3.10 or older",
        "3.11": "3.11" if CURRENT_VERSION == "3.12" else "3.12",
        "3.15": "3.15 or newer" if CURRENT_VERSION == "3.14" else "3.14",
    }
    assert raised.value.version == expected.get(version, version)


def test_an_undefined_global_is_reported_by_name():
    code = (lambda rows: [(lambda: abs(row) * SCALE)() for row in rows]).__code__
    encoded = base64.b64encode(marshal.dumps(code)).decode()

    def load_function(code, defaults, closure, global_variables):
        return FunctionType(marshal.loads(base64.b64decode(code)), global_variables)

    with pytest.raises(UsageError, match=r"'SCALE'\. .*--custom-objects"):
        keras_lambdas.wrap_function_loader(load_function, {})(encoded)
    assert keras_lambdas.wrap_function_loader(load_function, {"SCALE": 5})(encoded)([-2]) == [10]
