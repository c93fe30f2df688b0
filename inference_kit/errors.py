"""The exception classes, each with its HTTP status code, and helpers for their messages."""

import json
import reprlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    HTTPError = Exception
else:
    try:
        # The container preserves the status code of falcon's errors only.
        from falcon import HTTPError
    except ImportError:
        HTTPError = Exception

# SageMaker returns at most 2048 characters of an error, including its own prefix.
MAX_MESSAGE_LENGTH = 1700


class KitError(HTTPError):
    """The base class of the kit's errors. `str(error)` is the complete message."""

    http_status = 500

    def __init__(self, message: str) -> None:
        self.message = _truncate_message(message)
        if HTTPError is not Exception:
            super().__init__(self.http_status, description=self.message)  # type: ignore[call-arg]
        self.args = (self.message,)

    def __str__(self) -> str:
        return self.message

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.message!r})"


class BadRequest(KitError):
    """The request is invalid."""

    http_status = 400


class SchemaMismatchError(BadRequest):
    """The names, shapes or missing values of a record do not match the signature."""


class ValueTypeError(BadRequest):
    """A value has the wrong type. `generic_message` is the message without the quoted value."""

    def __init__(self, message: str, generic_message: str = "") -> None:
        super().__init__(message)
        self.generic_message = generic_message


class NotFound(BadRequest):
    http_status = 404


class NotAcceptable(BadRequest):
    http_status = 406


class TooLarge(BadRequest):
    http_status = 413


class UnsupportedMediaType(BadRequest):
    http_status = 415


class InternalError(KitError):
    """The model or the script failed on a valid request."""


class Unavailable(InternalError):
    http_status = 503


class DeadlineExceeded(InternalError):
    http_status = 504


class UsageError(KitError):
    """An invalid option, path, script or archive."""


def get_http_status(error: Exception) -> int:
    return error.http_status if isinstance(error, KitError) else 500


_value_repr = reprlib.Repr()
_value_repr.maxstring = _value_repr.maxother = 80
_value_repr.maxlevel = 2


def format_value(value: object) -> str:
    """Return `value` quoted, escaped and truncated, for an error message."""
    return _value_repr.repr(value)


def format_names(names: Iterable[object], max_count: int = 40) -> str:
    texts = sorted(map(format_value, names))
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix if texts else "none"


def _truncate_message(message: str) -> str:
    """Remove the middle, because a message starts with its cause and ends with a hint."""
    end_length = MAX_MESSAGE_LENGTH // 2
    truncated = message
    while len(json.dumps(truncated[: MAX_MESSAGE_LENGTH + 1])) > MAX_MESSAGE_LENGTH:
        end_length = end_length * 9 // 10
        truncated = f"{message[:end_length]} ... {message[-end_length:]}"
    return truncated
