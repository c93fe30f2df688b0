"""The CLI and its commands. This package is not bundled in archives."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inference_kit.tools.aws.container import container_definition

__all__ = ["container_definition"]


def __getattr__(name: str) -> Any:
    """Import boto3 lazily, because most commands do not need it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.aws.container"), name)
