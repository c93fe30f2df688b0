"""Request handlers for SageMaker's TensorFlow Serving container, and a client to call it."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from inference_kit.runtime import settings as _settings

__version__ = "0.3.0"

if TYPE_CHECKING:
    from inference_kit.client import Client
    from inference_kit.container.functions import input_handler, output_handler, predict
    from inference_kit.container.handlers import handler, make_handler
    from inference_kit.errors import BadRequest, KitError
    from inference_kit.images import Picture
    from inference_kit.pipeline.request import Request, request
    from inference_kit.tasks.audio import read_audio
    from inference_kit.tasks.ranking import sigmoid, softmax, top_k
    from inference_kit.tasks.spans import entities, find_answers
    from inference_kit.tasks.tokens import tokenize

__all__ = [
    "BadRequest",
    "Client",
    "KitError",
    "Picture",
    "Request",
    "entities",
    "find_answers",
    "handler",
    "input_handler",
    "make_handler",
    "output_handler",
    "predict",
    "read_audio",
    "request",
    "sigmoid",
    "softmax",
    "tokenize",
    "top_k",
]

# Imported on first use, so that the client does not load gRPC and `--help` does not load numpy.
_MODULE_BY_EXPORT = {
    "BadRequest": "errors",
    "Client": "client",
    "KitError": "errors",
    "Picture": "images",
    "entities": "tasks.spans",
    "find_answers": "tasks.spans",
    "Request": "pipeline.request",
    "handler": "container.handlers",
    "input_handler": "container.functions",
    "make_handler": "container.handlers",
    "output_handler": "container.functions",
    "predict": "container.functions",
    "read_audio": "tasks.audio",
    "sigmoid": "tasks.ranking",
    "softmax": "tasks.ranking",
    "request": "pipeline.request",
    "tokenize": "tasks.tokens",
    "top_k": "tasks.ranking",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"inference_kit {__version__} (at {__path__[0]}) has no {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_BY_EXPORT[name]}"), name)
    return value


# In the container, configure the workers when the script is imported, before the first request.
if _settings.get_default_model_name() is not None and "falcon" in sys.modules:
    import_module(f"{__name__}.container.handlers")
