"""The errors of the blocking client."""

from http import HTTPStatus

from moorage.core.errors import MoorageError


class RemoteError(MoorageError):
    """The cluster could not be reached, or refused. `status` is the HTTP code, or 0 if no answer came."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status in (0, HTTPStatus.TOO_MANY_REQUESTS) or self.status >= HTTPStatus.INTERNAL_SERVER_ERROR


class PlainTextError(RemoteError):
    """The refusal had no `Status` object in its body, as when it comes from a proxy."""


class UnsentError(RemoteError):
    """The request never left, so it changed nothing."""
