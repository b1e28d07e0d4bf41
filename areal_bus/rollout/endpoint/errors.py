"""Errors in each API's own shape and words, by which agents recognise them."""

from areal_bus.rollout.calls import CallRefused, ContextOverflow, UnknownReply
from areal_bus.rollout.endpoint.exchange import Json


class HttpRefusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
}
_OPENAI_CODES = {401: "invalid_api_key", 404: "unknown_url", 413: "request_too_large", 500: "server_error"}


def openai_error(error: Exception) -> tuple[int, Json]:
    status, message = _status(error), str(error)
    code = _OPENAI_CODES.get(status)
    if isinstance(error, ContextOverflow):
        code, counted = "context_length_exceeded", ""
        if error.tokens:
            counted = (
                f"This model's maximum context length is {error.limit} tokens. "
                f"However, your messages resulted in {error.tokens} tokens. "
            )
        # Agents search the exception's text, and the SDK leaves the code out of that.
        message = f"Your input exceeds the context window of this model ({code}). {counted}{error}"
    elif isinstance(error, UnknownReply):
        code = "previous_response_not_found"
    kind = "server_error" if status == 500 else "invalid_request_error"
    field = error.field if isinstance(error, CallRefused) else None
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}


def anthropic_error(error: Exception) -> tuple[int, Json]:
    status = _status(error)
    described: Json = {"message": str(error)}
    if isinstance(error, ContextOverflow):
        counted = f": {error.tokens} tokens > {error.limit} maximum" if error.tokens else ""
        described["message"] = f"prompt is too long{counted}. {error}"
    elif isinstance(error, UnknownReply):  # the SDK then sends the whole history
        status, described["details"] = 404, {"error_code": "thread_not_found"}
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    return status, {"type": "error", "error": {"type": kind, **described}}


def _status(error: Exception) -> int:
    return error.status if isinstance(error, HttpRefusal) else 400
