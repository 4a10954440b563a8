import contextlib
import json
import socket

import httpx
import jsonschema
import psutil
import pytest

from deployments.feeds import MIN_STREAMS
from tests.waiting import eventually

ENDLESS = {"model": "small", "prompt": "Once upon a time", "max_tokens": 8000, "ignore_eos": True, "n": 2}


@contextlib.contextmanager
def open_request(http, body):
    data = json.dumps(body).encode()
    with socket.create_connection((http.base_url.host, http.base_url.port), timeout=30) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
        )
        yield


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("stream", [False, True])
def test_closing_the_socket_stops_generation(http, replica, when_idle, stream, n):
    with open_request(http, ENDLESS | {"stream": stream, "n": n}):
        at_close = eventually(lambda: (stats := replica("small"))["running"] == n and stats)
    after = when_idle("small")
    assert after["kv"]["used"] == 0
    assert after["steps"] - at_close["steps"] < 100


def test_giving_up_on_a_large_request_drops_the_choices_that_wait_too(http, when_idle):
    body = ENDLESS | {"prompt": [[1000 + index] * 16 for index in range(256)], "n": 1}
    for _ in range(3):  # the later ones would find a connection from HAProxy that has been used
        before = when_idle("small")
        with pytest.raises(httpx.ReadTimeout):
            http.post("/v1/completions", json=body, headers={"Connection": "close"}, timeout=2)
        assert when_idle("small")["steps"] - before["steps"] < 200


@pytest.mark.parametrize("stream", [False, True])
def test_killing_the_ingress_frees_its_pages(http, replica, when_idle, stream):
    with open_request(http, ENDLESS | {"stream": stream}):
        eventually(lambda: replica("small")["running"] == 2)
        before = replica("small")
        psutil.Process(replica("ingress")["pid"]).kill()
        after = when_idle("small")
    assert after["kv"]["used"] == 0
    assert after["steps"] - before["steps"] < 100


def test_a_guided_stream_outlives_its_only_model_replica(client, http, replica):
    schema = {"type": "array", "items": {"type": "string", "minLength": 20}, "minItems": 8}
    options = {
        "model": "small",
        "prompt": "Reasons:",
        "max_tokens": 120,
        "seed": 5,
        "extra_body": {"guided_json": schema},
    }
    expected, pid = client.completions.create(**options).choices[0], replica("small")["pid"]
    stream = iter(client.completions.create(**options, stream=True))
    choices = [next(stream).choices[0] for _ in range(3)]
    fork_server = psutil.Process(pid).parent()
    fork_server.suspend()  # or the replacement could be up before /health misses the model
    try:
        psutil.Process(pid).kill()
        assert eventually(lambda: http.get("/health").status_code == 503)
    finally:
        fork_server.resume()
    choices += [chunk.choices[0] for chunk in stream]
    assert ("".join(choice.text for choice in choices), choices[-1].closed_at) == (expected.text, expected.closed_at)
    jsonschema.validate(json.loads(expected.text), schema)
    assert eventually(lambda: http.get("/health").status_code == 200)


def test_streams_that_share_a_feed_outlive_the_postprocess_replica(client, replica, when_idle):
    options = {"model": "small", "prompt": "Once upon a time", "max_tokens": 64, "seed": 3, "n": 2 * MIN_STREAMS}
    options["extra_body"] = {"ignore_eos": True}
    expected = [choice.text for choice in client.completions.create(**options).choices]
    texts, pid = [""] * len(expected), replica("postprocess")["pid"]
    for count, chunk in enumerate(client.completions.create(**options, stream=True)):
        texts[chunk.choices[0].index] += chunk.choices[0].text
        if count == 3 * len(expected):
            psutil.Process(pid).kill()
    assert texts == expected
    assert replica("postprocess")["pid"] != pid
    assert when_idle("small")["kv"]["used"] == 0
