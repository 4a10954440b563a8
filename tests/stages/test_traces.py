"""A request's spans, as a collector gets them. tests/cluster has one trace across Ray's replicas."""

import asyncio
import uuid

import pytest

from endstop import tracing
from endstop.protocol.errors import ConfigError, ReplicaLostError
from tests.collector import attributes, collecting, traceparent
from tests.engines.driving import VLLM_ARGS
from tests.local import serving

ON_VLLM = {"engine": "vllm", "dtype": "float32", "engine_args": VLLM_ARGS}
SECRET = "hello world"


@pytest.fixture
def set_variables(monkeypatch):
    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        tracing.get_tracer.cache_clear()

    yield set_variables
    tracing.get_tracer.cache_clear()


@pytest.mark.parametrize("engine", [pytest.param({}, id="native"), pytest.param(ON_VLLM, marks=pytest.mark.vllm)])
async def test_a_trace_has_each_stage_and_each_resume_and_none_of_the_text(
    engine, tiny_folder, shared_cache, set_variables, monkeypatch
):
    async def send(body, flags="01"):
        trace_id = uuid.uuid4().hex
        return trace_id, await local.http.post("/v1/completions", json=body, headers=traceparent(trace_id, flags))

    async def lose_the_replica_once(choice):
        async for chunk in real(choice):
            yield chunk
            if not choice.generation.output_ids:
                raise ReplicaLostError

    with collecting() as collector:
        set_variables(collector.environment)
        async with serving(tiny_folder, shared_cache, **engine) as local:
            real, body = local.graph.stream, {"prompt": SECRET, "max_tokens": 200, "temperature": 0.5}
            unsampled, _ = await send(body | {"max_tokens": 1}, flags="00")
            refused, refusal = await send(body | {"guided_regex": f"({SECRET}"})
            monkeypatch.setattr(local.graph, "stream", lose_the_replica_once)
            trace_id, response = await send(body | {"guided_regex": f"[a-z]{{150}}{SECRET}"})
        spans = [span for span, _ in await asyncio.to_thread(collector.trace, trace_id, "text_completion model")]

    attempt = ["queue", "prefill", "decode"]
    assert [span.name for span in spans[1:]] == ["preprocess", "compile", *attempt, "resume", *attempt]
    root, usage = spans[0], response.json()["usage"]
    assert (root.parent_span_id.hex(), {it.parent_span_id for it in spans[1:]}) == ("0" * 14 + "ab", {root.span_id})
    assert spans[3].end_time_unix_nano == spans[4].start_time_unix_nano
    assert [attributes(spans[index])["endstop.resumed_tokens"] > 0 for index in (4, 8)] == [False, True]
    assert attributes(root).items() >= {
        ("gen_ai.operation.name", "text_completion"),
        ("gen_ai.request.model", "model"),
        ("gen_ai.request.temperature", 0.5),
        ("gen_ai.response.id", response.json()["id"]),
        ("gen_ai.usage.input_tokens", usage["prompt_tokens"]),
        ("gen_ai.usage.output_tokens", usage["completion_tokens"]),
        ("http.response.status_code", 200),
    }
    assert attributes(root)["gen_ai.response.finish_reasons"] == ["stop"]

    failed = {span.name: attributes(span).get("error.type") for span, _ in collector.trace(refused, "HTTP")}
    assert failed == dict.fromkeys(["HTTP", "preprocess", "compile"], refusal.json()["error"]["code"])
    sent = b"".join(collector.bodies)
    assert (b"hello" in sent, bytes.fromhex(unsampled) in sent) == (False, False)


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"OTEL_SERVICE_NAME": "ours"},
        {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_SDK_DISABLED": "TRUE"},
        {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_TRACES_EXPORTER": "none"},
    ],
)
def test_traces_are_off_unless_asked_for(variables, set_variables):
    set_variables(variables)
    assert not tracing.begin_request("HTTP", {b"traceparent": traceparent("1" * 32)["traceparent"].encode()})


@pytest.mark.parametrize("name", ["OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_PROTOCOL"])
def test_an_exporter_that_we_lack_is_named(name, set_variables):
    set_variables({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", name: "zipkin"})
    with pytest.raises(ConfigError, match=f"{name} is zipkin"):
        tracing.get_tracer()
