"""Keeps a server full with a batch's lines, and records each answer."""

import asyncio
import contextlib
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from pydantic_core import from_json

from endstop.protocol.errors import ConfigError
from endstop.protocol.validation import quote
from endstop_cli.batch.journal import BatchJournal, Line
from endstop_cli.batch.lines import BadLineError, HttpRequest, as_request, parse_line

_BATCHES_IN_FLIGHT = 2
_DEFAULT_WINDOW = 128
_MAX_BYTES_IN_FLIGHT = 128 << 20
_STATS_PERIOD_S = 5.0
RETRY_DELAYS_S = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0)  # for a server that cannot be reached
_NUM_TRIES = 3  # for a line on which the server fails


class HttpResponse(NamedTuple):
    status: int
    headers: dict[str, str]  # by their names in lower case
    body: bytes


Send = Callable[[HttpRequest], Awaitable[HttpResponse]]  # raises ConnectionError


class BatchRunner:
    """Sends a batch's pending lines concurrently, and records each answer in the journal.

    A window limits the requests in flight. A 429 halves it, and each answer adds one back, up to `concurrency` or else
    to a bound that follows what the replicas can take.
    """

    def __init__(self, journal: BatchJournal, send: Send, concurrency: int | None) -> None:
        self._journal, self._send = journal, send
        self._is_fixed = concurrency is not None
        self._max_window = self._window = concurrency or _DEFAULT_WINDOW
        self._num_in_flight = 0
        self._last_cut = 0.0
        self._slot_freed = asyncio.Condition()

    async def run(self) -> None:
        """Answers every pending line.

        Raises `ConfigError` if the server is not there or wants a key. The remaining lines then get no row.
        """
        sizes: dict[asyncio.Task[None], int] = {}
        poller = asyncio.create_task(self._poll_capacity())
        try:
            for line in self._journal.pending():
                while len(sizes) >= self._max_window or sum(sizes.values()) > _MAX_BYTES_IN_FLIGHT:
                    await _reap(sizes)
                sizes[asyncio.create_task(self._answer(line))] = len(line.text)
            while sizes:
                await _reap(sizes)
        finally:
            for task in (poller, *sizes):
                task.cancel()
            await asyncio.gather(poller, *sizes, return_exceptions=True)

    async def _answer(self, line: Line) -> None:
        custom_id = response = None
        try:
            fields = parse_line(line.text)
            if line.first_number != line.number:
                message = f"line {line.first_number} has the custom_id {quote(fields['custom_id'])} already"
                raise BadLineError("duplicate_custom_id", message)
            custom_id = fields["custom_id"]
            answer = await self._send_with_retries(as_request(fields))
            body = _decoded(answer.body)
            response = {"status_code": answer.status, "request_id": answer.headers.get("x-request-id"), "body": body}
            if answer.status != 200:
                detail = _error_of(answer)
                message = str(detail.get("message") or f"the server answered {answer.status}").removesuffix(".")
                raise BadLineError(detail.get("code") or detail.get("type") or "request_failed", message)
        except BadLineError as fault:
            error = {"code": fault.code, "message": f"Line {line.number}: {fault}.", "line": line.number}
            self._journal.record(line, custom_id, response, error)
        else:
            self._journal.record(line, custom_id, response, None)

    async def _send_with_retries(self, request: HttpRequest) -> HttpResponse:
        """Returns a request's final response, after retrying outages, 429s and server errors."""
        delays, num_failures = iter(RETRY_DELAYS_S), 0
        while True:
            try:
                answer, sent_at = await self._send_in_window(request)
                if _is_outage(answer):
                    raise ConnectionError(
                        f"it answers {answer.status}, {quote(_error_of(answer).get('message', 'with no reason'))}"
                    )
            except ConnectionError as error:
                if (delay := next(delays, None)) is None:
                    raise ConfigError(f"The server is not serving: {error}. Run this again to go on.") from None
                await asyncio.sleep(delay)
                continue
            if answer.status in (401, 403):
                raise ConfigError("The server wants an API key. Set ENDSTOP_API_KEY to one of its keys.")
            if answer.status == 429:
                await self._back_off(answer, sent_at)
                continue
            if answer.status >= 500 and answer.status != 503:  # a 503 here is a lost replica, which the server retried
                num_failures += 1
                if num_failures < _NUM_TRIES:
                    await asyncio.sleep(RETRY_DELAYS_S[num_failures - 1])
                    continue
            self._window = min(self._max_window, self._window + 1)
            return answer

    async def _send_in_window(self, request: HttpRequest) -> tuple[HttpResponse, float]:
        """Waits for room in the window and sends the request. Returns the response, and the time of sending."""
        async with self._slot_freed:
            await self._slot_freed.wait_for(lambda: self._num_in_flight < self._window)
            self._num_in_flight += 1
        try:
            sent_at = time.monotonic()
            return await self._send(request), sent_at
        finally:
            self._num_in_flight -= 1
            async with self._slot_freed:
                self._slot_freed.notify(2)  # the window may have grown by one

    async def _back_off(self, answer: HttpResponse, sent_at: float) -> None:
        if sent_at > self._last_cut:  # a request sent before the last cut was refused for the same overload
            self._window, self._last_cut = max(1, self._window // 2), time.monotonic()
        given = answer.headers.get("retry-after", "")
        await asyncio.sleep((int(given) if given.isdecimal() else 1) * random.uniform(1, 1.5))

    async def _poll_capacity(self) -> None:
        """Keeps the window's bound in line with the replicas' batch sizes in /stats, unless `concurrency` is set."""
        while not self._is_fixed:
            with contextlib.suppress(ConnectionError, KeyError, TypeError):  # another server may have no /stats
                replicas = _decoded((await self._send(HttpRequest("GET", "/stats", b""))).body)["replicas"]
                self._max_window = max(
                    _DEFAULT_WINDOW, _BATCHES_IN_FLIGHT * sum(it.get("max_running", 0) for it in replicas)
                )
            await asyncio.sleep(_STATS_PERIOD_S)


async def _reap(sizes: dict[asyncio.Task[None], int]) -> None:
    """Waits for at least one task, removes the finished ones from `sizes`, and raises any error of theirs."""
    for task in (await asyncio.wait(sizes, return_when=asyncio.FIRST_COMPLETED))[0]:
        task.result()
        del sizes[task]


def _decoded(body: bytes) -> Any:
    try:
        return from_json(body)
    except ValueError:
        return body.decode(errors="replace")


def _error_of(answer: HttpResponse) -> dict[str, Any]:
    detail = body.get("error") if isinstance(body := _decoded(answer.body), dict) else None
    return detail if isinstance(detail, dict) else {}


def _is_outage(answer: HttpResponse) -> bool:
    """Returns whether a response means that the server is down, and not that this line failed.

    `replica_lost` counts as the line's failure, since the server has already retried it as often as it can afford.
    """
    if answer.status in (502, 503):
        return _error_of(answer).get("code") != "replica_lost"
    return answer.status >= 500 and not _error_of(answer)
