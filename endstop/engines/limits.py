"""Checks that a request fits a model's context and vocabulary.

The preprocess stage runs these checks first. An engine runs them again, since replicas' limits may differ.
"""

from collections.abc import Collection
from dataclasses import replace

from endstop.protocol.errors import RequestError
from endstop.protocol.messages import GenerationRequest, PoolingRequest


def fit_budget(request: GenerationRequest, max_length: int) -> GenerationRequest:
    """Lowers a budget to what this replica has room for, if a whole reply still fits."""
    room = max_length - len(request.prompt_ids)
    if request.least_budget and len(request.output_ids) + request.least_budget <= room < request.sampling.max_tokens:
        return replace(request, sampling=replace(request.sampling, max_tokens=room))
    return request


def check_request(
    request: GenerationRequest, max_length: int, vocabulary_size: int, min_output_tokens: int = 0
) -> None:
    """Raises `RequestError` if the prompt is empty, leaves no room for the reply, or has an unknown token id.

    `min_output_tokens` is the number of tokens that the engine needs after the prompt even if `max_tokens` is less.
    """
    param, budget_param = (request.field_names.get(name, name) for name in ("prompt", "max_tokens"))
    max_tokens = max(request.sampling.max_tokens, min_output_tokens)
    check_length(len(request.prompt_ids), max_tokens, max_length, param, budget_param)
    check_token_ids(request.prompt_ids + request.output_ids, vocabulary_size, param)
    if not request.prompt_ids:
        raise RequestError("The prompt has no tokens.", param)


def check_inputs(request: PoolingRequest, max_length: int, vocabulary_size: int) -> None:
    """Raises `RequestError` if a pooling input is empty, is too long, or has an unknown token id."""
    for each in request.inputs:
        if not 0 < len(each.token_ids) <= max_length:
            message = f"An input has {len(each.token_ids)} tokens, but this model takes from 1 to {max_length}."
            raise RequestError(message, "input", "context_length_exceeded")
        check_token_ids(each.token_ids, vocabulary_size, "input")


def check_length(
    num_prompt_tokens: int, max_tokens: int | None, max_length: int, param: str, budget_param: str
) -> None:
    """Raises `RequestError` if the prompt leaves no room for `max_tokens`, or for one token if that is None.

    `param` and `budget_param` are the names that the client's API has for the prompt and for `max_tokens`.
    """
    room = max_length - num_prompt_tokens
    limit = f"The longest request that this model takes is {max_length} tokens"
    if room < (0 if max_tokens == 0 else 1):
        message = f"{limit}, reply included, but {param} has {num_prompt_tokens}. Shorten it."
        raise RequestError(message, param, "context_length_exceeded")
    if max_tokens is not None and max_tokens > room:
        message = (
            f"{limit}, but {param} has {num_prompt_tokens} and {budget_param} is {max_tokens}. "
            f"Lower {budget_param} to {room}, or shorten {param}."
        )
        raise RequestError(message, budget_param, "context_length_exceeded")


def check_token_ids(token_ids: Collection[int], vocabulary_size: int, param: str, advice: str = "") -> None:
    if token_ids and (min(token_ids) < 0 or max(token_ids) >= vocabulary_size):
        culprit = next(token_id for token_id in token_ids if not 0 <= token_id < vocabulary_size)
        message = f"{param} has the token id {culprit}, but this model's vocabulary is 0 to {vocabulary_size - 1}."
        raise RequestError(message + advice, param, "invalid_token_id")
