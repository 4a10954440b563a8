"""Any failure as an OpenAI error."""

import logging

from starlette.exceptions import HTTPException

from endstop.api.replies import ErrorDetail, ErrorReply
from endstop.errors import BudgetError, RequestError

logger = logging.getLogger(__name__)


def error_reply(error: Exception) -> tuple[int, ErrorReply]:
    """The HTTP status and the body."""
    if isinstance(error, HTTPException):
        error = RequestError(f"{error.detail}. /docs lists the routes.", status=error.status_code)
    if not isinstance(error, RequestError):
        logger.error("A request failed.", exc_info=error)
        error = RequestError("The server failed on this request. Its log has the cause.", status=500)
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    detail = ErrorDetail(message=error.message, type=kind, param=error.param, code=error.code)
    if isinstance(error, BudgetError):
        detail.required_tokens = error.required_tokens
    return error.status, ErrorReply(error=detail)
