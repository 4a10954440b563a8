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

_BATCHES_IN_HAND = 2
_LEAST_WINDOW = 128
_MAX_BYTES_IN_HAND = 128 << 20
_SURVEY_PERIOD_S = 5.0
RETRY_DELAYS_S = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0)  # for a server that cannot be reached
_NUM_TRIES = 3  # for a line on which the server fails


class HttpResponse(NamedTuple):
    status: int
    headers: dict[str, str]  # by their names in lower case
    body: bytes


Send = Callable[[HttpRequest], Awaitable[HttpResponse]]  # raises ConnectionError


class BatchRunner:
    """The requests in flight follow what the replicas can take. A 429 halves them, and each answer adds one back."""

    def __init__(self, journal: BatchJournal, send: Send, concurrency: int | None) -> None:
        self._journal, self._send = journal, send
        self._is_fixed = concurrency is not None
        self._most = self._window = concurrency or _LEAST_WINDOW
        self._num_sent = 0
        self._last_cut = 0.0
        self._turn = asyncio.Condition()

    async def run(self) -> None:
        """Raises `ConfigError` if the server is not there, or wants a key. The lines left have no row."""
        sizes: dict[asyncio.Task[None], int] = {}
        survey = asyncio.create_task(self._follow_replicas())
        try:
            for line in self._journal.pending():
                while len(sizes) >= self._most or sum(sizes.values()) > _MAX_BYTES_IN_HAND:
                    await _reap(sizes)
                sizes[asyncio.create_task(self._answer(line))] = len(line.text)
            while sizes:
                await _reap(sizes)
        finally:
            for task in (survey, *sizes):
                task.cancel()
            await asyncio.gather(survey, *sizes, return_exceptions=True)

    async def _answer(self, line: Line) -> None:
        custom_id = response = None
        try:
            fields = parse_line(line.text)
            if line.first_number != line.number:
                message = f"line {line.first_number} has the custom_id {quote(fields['custom_id'])} already"
                raise BadLineError("duplicate_custom_id", message)
            custom_id = fields["custom_id"]
            answer = await self._deliver(as_request(fields))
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

    async def _deliver(self, call: HttpRequest) -> HttpResponse:
        delays, num_failures = iter(RETRY_DELAYS_S), 0
        while True:
            try:
                answer, sent_at = await self._in_turn(call)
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
            elif answer.status < 500 or (num_failures := num_failures + 1) == _NUM_TRIES or answer.status == 503:
                self._window = min(self._most, self._window + 1)
                return answer
            else:
                await asyncio.sleep(RETRY_DELAYS_S[num_failures - 1])

    async def _in_turn(self, call: HttpRequest) -> tuple[HttpResponse, float]:
        async with self._turn:
            await self._turn.wait_for(lambda: self._num_sent < self._window)
            self._num_sent += 1
        try:
            sent_at = time.monotonic()
            return await self._send(call), sent_at
        finally:
            self._num_sent -= 1
            async with self._turn:
                self._turn.notify(2)  # the window may have grown by one

    async def _back_off(self, answer: HttpResponse, sent_at: float) -> None:
        if sent_at > self._last_cut:  # those sent before it were refused for the same crowd
            self._window, self._last_cut = max(1, self._window // 2), time.monotonic()
        given = answer.headers.get("retry-after", "")
        await asyncio.sleep((int(given) if given.isdecimal() else 1) * random.uniform(1, 1.5))

    async def _follow_replicas(self) -> None:
        while not self._is_fixed:
            with contextlib.suppress(ConnectionError, KeyError, TypeError):  # another server may have no /stats
                replicas = _decoded((await self._send(HttpRequest("GET", "/stats", b""))).body)["replicas"]
                self._most = max(_LEAST_WINDOW, _BATCHES_IN_HAND * sum(it.get("max_running", 0) for it in replicas))
            await asyncio.sleep(_SURVEY_PERIOD_S)


async def _reap(sizes: dict[asyncio.Task[None], int]) -> None:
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
    """Not the line's fault. One that has lost its replicas has had all the tries that the server can afford."""
    if answer.status in (502, 503):
        return _error_of(answer).get("code") != "replica_lost"
    return answer.status >= 500 and not _error_of(answer)
