"""Calls between deployments, with Ray's failures put in Endstop's terms.

A refusal travels as a value. Raised, Ray would log it with a traceback and count it against the replica.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Iterator
from typing import Any, TypeVar

from grpc import RpcError
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError, RequestCancelledError

from deployments import ray_internals
from endstop.logs import current_request, log_failure, safe_id
from endstop.protocol.errors import ConfigError, ReplicaLostError, RequestError, internal_error

T = TypeVar("T")
Handle = Any  # a DeploymentHandle, or one of its methods
Failure = ConfigError | ReplicaLostError | RequestError

logger = logging.getLogger("endstop")

_FAILURES = (ConfigError, ReplicaLostError, RequestError)


async def answer(work: Awaitable[T]) -> T | Failure:
    """Runs the callee's side of `call`, and returns a failure as a value."""
    _adopt_request_id()
    try:
        return await work
    except Exception as error:
        return _as_failure(error)


async def answers(items: AsyncGenerator[T, None]) -> AsyncGenerator[T | Failure, None]:
    """Runs the callee's side of `stream`, and yields a failure as the last item."""
    _adopt_request_id()
    try:
        async with contextlib.aclosing(items):
            async for item in items:
                yield item
    except Exception as error:
        yield _as_failure(error)


async def call(method: Handle, *args: Any) -> Any:
    """Calls another deployment, and raises the failure that it returns. Cancelling this cancels the callee."""
    response = method.remote(*args)
    try:
        with _translated_failures():
            return _unwrap(await response)
    except asyncio.CancelledError:
        response.cancel()
        raise


async def stream(method: Handle, *args: Any) -> AsyncGenerator[Any, None]:
    """Like `call`, for a `method` that has `stream=True`. Closing the generator cancels the callee."""
    response = method.remote(*args)
    try:
        with _translated_failures():
            async for item in response:
                yield _unwrap(item)
    finally:
        response.cancel()


async def ask_every_replica(handle: Handle, method_name: str, timeout_s: float) -> list[Any]:
    """Returns the answers that come in time. It skips the queues, and wakes no deployment that is scaled to zero."""
    try:
        async with asyncio.timeout(timeout_s):
            results = await ray_internals.broadcast(handle, method_name)
    except (TimeoutError, DeploymentUnavailableError):
        return []
    replies = await asyncio.gather(*(asyncio.wait_for(result, timeout_s) for result in results), return_exceptions=True)
    return [reply for reply in replies if not isinstance(reply, BaseException)]


def _adopt_request_id() -> None:
    current_request.set(safe_id(ray_internals.current_request_id()) or "-")


def _as_failure(error: Exception) -> Failure:
    """Returns an error that is safe to send. Ray would log any other with its message, which may quote a prompt."""
    if isinstance(error, _FAILURES):
        return error
    log_failure(logger, error)
    return internal_error()


def _unwrap(item: T | Failure) -> T:
    if isinstance(item, _FAILURES):
        raise item
    return item


@contextlib.contextmanager
def _translated_failures() -> Iterator[None]:
    try:
        yield
    except (RayActorError, RpcError) as error:
        raise ReplicaLostError(str(error)) from error
    except (asyncio.CancelledError, RequestCancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError from None
        raise ReplicaLostError("The router hung up on a dead replica.") from error
    except DeploymentUnavailableError as error:
        message = "A deployment that this request needs has failed to start. The server's log has the cause."
        raise RequestError(message, code="unavailable", status=503) from error
