"""Describes a request on its span, in the terms of OpenTelemetry's conventions for generative AI."""

from contextlib import aclosing

from endstop.protocol.inputs import Conversation, GenerationInput, PoolingInput
from endstop.protocol.messages import ChoiceRequest
from endstop.stages.resume import Chunks
from endstop.tracing import Span

_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty")


def describe_generation(span: Span, given: GenerationInput, choices: list[ChoiceRequest], reply_id: str) -> None:
    operation = "chat" if isinstance(given.source, Conversation) else "text_completion"
    _describe(span, operation, choices[0].served_name)
    request = choices[0].generation
    span.set({f"gen_ai.request.{name}": getattr(request.sampling, name) for name in _SAMPLING})
    span.set({"gen_ai.request.choice.count": len(choices), "gen_ai.response.id": reply_id})
    span.set({"gen_ai.output.type": "json" if request.constraint and request.constraint.kind == "schema" else "text"})


def describe_pooling(span: Span, given: PoolingInput, model: str) -> None:
    _describe(span, "embeddings" if given.task == "embed" else given.task, model)


async def traced(span: Span, chunks: Chunks) -> Chunks:
    """Passes the chunks on, and notes how the reply went."""
    num_tokens, reasons = 0, {}
    try:
        async with aclosing(chunks):
            async for index, chunk in chunks:
                num_tokens += len(chunk.token_ids)
                span.set({"gen_ai.usage.output_tokens": num_tokens})  # as it goes, since the client may hang up
                if chunk.finish_reason:
                    reasons[index] = chunk.finish_reason
                    span.set({"gen_ai.response.finish_reasons": [reason for _, reason in sorted(reasons.items())]})
                yield index, chunk
    except Exception as error:  # a stream that fails has sent its status of 200 already
        span.fail(error)
        raise


def _describe(span: Span, operation: str, model: str) -> None:
    attributes = {"gen_ai.operation.name": operation, "gen_ai.provider.name": "endstop"}
    span.set(attributes | {"gen_ai.request.model": model, "gen_ai.response.model": model}, f"{operation} {model}")
