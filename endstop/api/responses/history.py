"""Joins a request's input to the stored responses and items that it names, and stores the response to it."""

import asyncio
import logging
from functools import partial

from pydantic_core import to_json
from starlette.requests import Request

from endstop.api.conversation import MAX_MESSAGES
from endstop.api.handler import RequestHandler
from endstop.api.middleware import RequestContext
from endstop.api.responses.items import InputItem
from endstop.api.responses.reply import ResponsesReply
from endstop.api.responses.request import ResponsesRequest
from endstop.protocol.errors import ReplicaLostError, RequestError
from endstop.protocol.validation import quote
from endstop.stages.response_store import StoredItem, StoredResponse

logger = logging.getLogger(__name__)

_UNASKED_TIMEOUT_S = 2.0  # a reply that did not ask to be stored must not wait for a lost registry
_WHY_MISSING = "It may have expired, been deleted, been made with store set to false, or belong to another API key."


class History:
    """The stored responses, as one request's caller sees them."""

    def __init__(self, handler: RequestHandler, request: Request) -> None:
        self._handler, self._request = handler, request
        self._context = RequestContext.of(request.scope)
        self._store, self._owner = handler.graph.responses, self._context.caller.owner

    async def get(self, response_id: str, param: str = "response_id", status: int = 404) -> StoredResponse:
        work = self._handler.registry(partial(self._store.get, self._owner, response_id))
        if (stored := await self._context.run(work)) is None:
            raise self._missing("response", response_id, param, status)
        return stored

    async def delete(self, response_id: str) -> None:
        if not await self._context.run(self._handler.registry(partial(self._store.delete, self._owner, response_id))):
            raise self._missing("response", response_id, "response_id", 404)

    async def conversation(self, body: ResponsesRequest) -> list[tuple[str, InputItem]]:
        """Returns every item that the model is to see, each with the field to blame for it."""
        if body.store and not self._handler.config.responses.disk_bytes:
            message = "store is true, but this server is set to keep no responses on disk. Set it to false."
            raise RequestError(message, "store", "unsupported_parameter")
        items: dict[str, InputItem | str] = {}  # a stored one is JSON
        if body.previous_response_id:
            previous = await self.get(body.previous_response_id, "previous_response_id", 400)
            items = {f"previous_response_id[{index}]": item.json for index, item in enumerate(previous.items)}
        referred = await self._referred(body.input)
        for index, item in enumerate(body.input):
            if item.type == "item_reference":
                if item.id not in referred:
                    raise self._missing("item", item.id, f"input[{index}].id", 400)
                items[f"input[{index}]"] = referred[item.id]
            elif not item.is_hosted:
                items[f"input[{index}]"] = item
        if not (size := sum(len(item) for item in items.values() if isinstance(item, str))):
            return _parsed(items)
        self._check_size(size, len(items))
        self._handler.hold_bytes(self._request, size)
        return await asyncio.to_thread(_parsed, items)

    async def keep(self, body: ResponsesRequest, items: list[tuple[str, InputItem]], reply: ResponsesReply) -> None:
        """Stores a response as its request asked. Only `store: true` makes a failure to do so the client's concern."""
        if body.store is False or not (body.store or self._handler.config.responses.memory_bytes):
            return None
        stored = await asyncio.to_thread(_for_store, [item for _, item in items], reply)
        if body.store:
            return await self._handler.registry(partial(self._store.save, self._owner, stored, True))
        try:
            async with asyncio.timeout(_UNASKED_TIMEOUT_S):
                await self._store.save(self._owner, stored, False)
        except (RequestError, ReplicaLostError, TimeoutError) as error:
            logger.warning("The response was not kept for later requests (%s).", type(error).__name__)

    async def _referred(self, items: list[InputItem]) -> dict[str, str]:
        if not (item_ids := [item.id or "" for item in items if item.type == "item_reference"]):
            return {}
        work = partial(self._store.items, self._owner, item_ids, self._handler.config.max_body_bytes)
        found = await self._context.run(self._handler.registry(work))
        self._check_size(sum(map(len, found.values())), len(found))
        return found

    def _check_size(self, num_bytes: int, num_items: int) -> None:
        """A conversation may be no larger by reference than it could be if it were sent whole."""
        if num_bytes > (max_bytes := self._handler.config.max_body_bytes):
            message = f"The stored items that the request names are over the limit of {max_bytes} bytes."
            raise RequestError(message, "input", "body_too_large", 413)
        if num_items > MAX_MESSAGES:
            raise RequestError(f"The conversation has {num_items} items, but the limit is {MAX_MESSAGES}.", "input")

    def _missing(self, kind: str, name: str | None, param: str, status: int) -> RequestError:
        limits = self._handler.config.responses
        cause = _WHY_MISSING if limits.disk_bytes or limits.memory_bytes else "This server is set to store nothing."
        code = "previous_response_not_found" if param == "previous_response_id" else f"{kind}_not_found"
        return RequestError(
            f"{param}: There is no stored {kind} with the id {quote(name)}. {cause}", param, code, status
        )


def _parsed(items: dict[str, InputItem | str]) -> list[tuple[str, InputItem]]:
    return [(param, InputItem.model_validate_json(it) if isinstance(it, str) else it) for param, it in items.items()]


def _for_store(inputs: list[InputItem], reply: ResponsesReply) -> StoredResponse:
    items = [*((item.listed(), False) for item in inputs), *((item, True) for item in reply.output)]
    stored = [StoredItem(item["id"], is_output, to_json(item).decode()) for item, is_output in items]
    return StoredResponse(reply.id, reply.model_dump_json(), stored)
