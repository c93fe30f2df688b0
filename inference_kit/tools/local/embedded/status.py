"""A failed call, as both of the server's APIs report it."""

from grpc import StatusCode


class StatusError(Exception):
    def __init__(self, message: str, code: StatusCode = StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code
