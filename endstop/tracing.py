"""OpenTelemetry traces, which are off unless the standard variables name an endpoint or an exporter.

A span's parent is always given as a W3C `traceparent`, which requests carry from stage to stage. It is "" for a request
that is not traced, and every span under that does nothing. No span may hold a client's text.
"""

import os
from collections.abc import Mapping
from contextvars import ContextVar
from functools import cache
from types import TracebackType
from typing import Any, Self

from endstop.protocol.errors import ConfigError, RequestError

Attributes = Mapping[str, Any]

current_trace: ContextVar[str] = ContextVar("current_trace", default="")  # in ingress, that of the HTTP request's span


class Span:
    """A span that has begun. As a context manager, it ends with the block, and notes an error by its code or type."""

    def __init__(self, span: Any = None) -> None:
        self._span = span
        self.traceparent = ""
        if span is not None and span.is_recording():
            context = span.get_span_context()
            self.traceparent = f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"

    def __bool__(self) -> bool:
        """Whether it is traced, and has not ended."""
        return self._span is not None and bool(self._span.is_recording())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, Exception):
            self.fail(error)
        self.end()

    def set(self, attributes: Attributes, name: str | None = None) -> None:
        if self:
            self._span.set_attributes(attributes)
            if name:
                self._span.update_name(name)

    def fail(self, error: Exception) -> None:
        """The error's message is left out, since it may quote a prompt."""
        if self:
            from opentelemetry.trace import StatusCode

            kind = (error.code or str(error.status)) if isinstance(error, RequestError) else type(error).__name__
            self.set({"error.type": kind})
            self._span.set_status(StatusCode.ERROR)

    def end(self, time: float | None = None) -> None:
        """Only the first call counts."""
        if self:
            self._span.end(_nanoseconds(time))


NO_SPAN = Span()


def begin(name: str, parent: str, attributes: Attributes | None = None, time: float | None = None) -> Span:
    """Begins a span, now or at a Unix time."""
    if not parent or (tracer := get_tracer()) is None:
        return NO_SPAN
    context = _context_of({"traceparent": parent})
    return Span(tracer.start_span(name, context, attributes=attributes, start_time=_nanoseconds(time)))


def begin_request(name: str, headers: Mapping[bytes, bytes]) -> Span:
    """Begins an HTTP request's span, in the client's trace if it sent a `traceparent`."""
    if (tracer := get_tracer()) is None:
        return NO_SPAN
    from opentelemetry.trace import SpanKind

    carrier = {key: headers.get(key.encode(), b"").decode("latin-1") for key in ("traceparent", "tracestate")}
    return Span(tracer.start_span(name, _context_of(carrier), SpanKind.SERVER))


@cache
def get_tracer() -> Any:
    """Returns this process's tracer, or None if traces are off. Raises `ConfigError` for an exporter that we lack."""
    has_endpoint = _otlp_setting("ENDPOINT") is not None
    exporter = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    if exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if exporter != "otlp":
        raise ConfigError(f"OTEL_TRACES_EXPORTER is {exporter}, but must be otlp or none.")
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": "endstop", "process.pid": os.getpid()})
    provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()))  # the variables win
    provider.add_span_processor(BatchSpanProcessor(_otlp_exporter()))
    return provider.get_tracer("endstop")


def _otlp_exporter() -> Any:
    match _otlp_setting("PROTOCOL") or "http/protobuf":
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            return over_http.OTLPSpanExporter()
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            return over_grpc.OTLPSpanExporter()
        case other:
            raise ConfigError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {other}, but must be http/protobuf or grpc.")


def _otlp_setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}") or None


def _context_of(carrier: dict[str, str]) -> Any:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().extract(carrier)


def _nanoseconds(time: float | None) -> int | None:
    return None if time is None else int(time * 1e9)
