"""How our data travels inside vLLM's requests and outputs.

Results and counters take the fields of encoder-cache connectors, which the config therefore forbids.
"""

import pickle
from collections import Counter
from dataclasses import replace
from typing import Any

from vllm import RequestOutput

from endstop.engines.vllm.request_state import RequestPayload
from endstop.protocol.messages import TokenChunk

KEY = "endstop"
STORE_COUNTS: Counter[str] = Counter()  # of the engine process's `PageFolder`, if it has one


def extra_args(payload: RequestPayload) -> dict[str, Any]:
    transfer = payload.request.handover and payload.request.handover.transfer
    return {KEY: pickle.dumps(payload), **({"kv_transfer_params": dict(transfer)} if transfer else {})}


def token_types(type_ids: tuple[int, ...]) -> dict[str, Any] | None:
    """Returns a pooling request's `extra_kwargs`. vLLM takes the one range of tokens that have type 1."""
    if 1 not in type_ids:
        return None
    return {"compressed_token_type_ids": (type_ids.index(1), type_ids.index(1) + type_ids.count(1))}


def read_chunk(output: RequestOutput) -> TokenChunk | None:
    """Returns what the request's policy made of this output's tokens, or raises the error that ended the request.

    Returns None for tokens of which there is nothing more to say.
    """
    results = [pickle.loads(data) for data in (output.ec_transfer_params or {}).get(KEY, ())]
    if not results:
        return None
    if isinstance(results[-1], Exception):
        raise results[-1]
    token_ids = tuple(output.outputs[0].token_ids)
    # vLLM can end a request only on a token. If the last result took none, that token is no part of the reply.
    token_ids = token_ids if results[-1].token_ids else token_ids[:-1]
    return replace(TokenChunk.join(results), token_ids=token_ids, num_cached_tokens=results[0].num_cached_tokens)


_add_output = RequestOutput.add


def add_output_keeping_results(self: RequestOutput, following: RequestOutput, aggregate: bool) -> None:
    """Replaces `RequestOutput.add`, which joins the outputs for a slow reader and keeps only the last one's results."""
    results = [data for output in (self, following) for data in (output.ec_transfer_params or {}).get(KEY, ())]
    _add_output(self, following, aggregate)
    if results:
        self.ec_transfer_params = {KEY: results}
