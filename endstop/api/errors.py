"""Writes any failure as an OpenAI error, or as an Anthropic one."""

import logging
from typing import Literal

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import Response

from endstop import metrics
from endstop.api.fields import Omitted
from endstop.logs import log_failure
from endstop.protocol.errors import BudgetError, RequestError, WrongTaskError, internal_error

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 504: "timeout_error"}
_ANTHROPIC_ROUTES = "/v1/messages"
_ROUTES_BY_TASK = {
    "generate": "/v1/chat/completions, /v1/completions, /v1/responses and /v1/messages",
    "embed": "/v1/embeddings",
    "classify": "/v1/classify",
    "rerank": "/v1/rerank and /v1/score",
}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None
    required_tokens: Omitted[int] = None


class ErrorReply(BaseModel):
    error: ErrorDetail


class AnthropicErrorDetail(ErrorDetail):
    details: Omitted[dict[str, str]] = None  # has the code again, where Anthropic's SDK looks for it


class AnthropicErrorReply(BaseModel):
    type: Literal["error"] = "error"
    error: AnthropicErrorDetail


def error_reply(error: Exception) -> tuple[int, ErrorReply]:
    """Returns the HTTP status and the body. Each call counts as one refusal in the metrics."""
    if isinstance(error, HTTPException):
        error = RequestError(f"{error.detail}. /docs lists the routes.", status=error.status_code)
    if not isinstance(error, RequestError):
        log_failure(logger, error)
        error = internal_error()
    elif error.status >= 500:
        logger.warning("The request ended with %d (%s).", error.status, error.code or "no code")
    metrics.REFUSALS.labels(error.code or str(error.status)).inc()
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    detail = ErrorDetail(message=error.message, type=kind, param=error.param, code=error.code)
    if isinstance(error, BudgetError):
        detail.required_tokens = error.required_tokens
    if isinstance(error, WrongTaskError):
        detail.message += f" It serves {_ROUTES_BY_TASK[error.task]}."
    return error.status, ErrorReply(error=detail)


def anthropic_error_reply(error: Exception) -> tuple[int, AnthropicErrorReply]:
    status, reply = error_reply(error)
    detail = AnthropicErrorDetail(**reply.error.model_dump())
    detail.type = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    if detail.code:
        detail.details = {"error_code": detail.code}
    return status, AnthropicErrorReply(error=detail)


def error_response(error: Exception, path: str) -> Response:
    """Returns the error in the shape that the clients of `path` expect."""
    status, body = anthropic_error_reply(error) if path.startswith(_ANTHROPIC_ROUTES) else error_reply(error)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else getattr(error, "headers", None)
    return Response(body.model_dump_json(), status, headers, "application/json")
