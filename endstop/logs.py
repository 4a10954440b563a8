"""Logging that tags each line with its request's id, and never quotes a request's content."""

import logging
import re
import traceback
from contextvars import ContextVar
from typing import TextIO

COMPILING_NOTICE = "Compiling the kernels for this CPU."  # `endstop serve` watches its log for this

current_request: ContextVar[str] = ContextVar("current_request", default="-")


def safe_id(given: str) -> str:
    """Returns a client's request id cut to 128 characters, with any that are unsafe in a log line replaced."""
    return re.sub(r"[^A-Za-z0-9._:-]", "_", given[:128])


def log_to(stream: TextIO | None) -> None:
    """Sends Endstop's log lines to `stream`, or to stderr if it is None, each with its request's id."""

    def name_request(record: logging.LogRecord) -> bool:
        record.request_id = getattr(record, "request_id", None) or current_request.get()
        return True

    handler = logging.StreamHandler(stream)
    handler.addFilter(name_request)
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s [%(request_id)s] %(message)s"))
    logger = logging.getLogger("endstop")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def log_failure(logger: logging.Logger, error: BaseException, request_id: str | None = None) -> None:
    """Logs an exception's type and traceback, and its causes'. Messages are left out: they may quote a prompt."""
    lines = []
    cause: BaseException | None = error
    while cause:
        lines += [f"{type(cause).__module__}.{type(cause).__qualname__}\n", *traceback.format_tb(cause.__traceback__)]
        cause = cause.__cause__
    logger.error("The request failed with %s", "".join(lines).rstrip(), extra={"request_id": request_id})
