import json
import socket

import pytest

from tests.serving import error_of

CHAT = ("/v1/chat/completions", {"model": "small", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 2})
TEXT = ("/v1/completions", {"model": "small", "prompt": "hi", "max_tokens": 2})
AUDIO = {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("base", "change", "param", "cause"),
    [
        (CHAT, {"temperature": -1}, "temperature", "is -1, but must be greater than or equal to 0"),
        (CHAT, {"temperature": "hot"}, "temperature", "must be a valid number"),
        (CHAT, {"top_p": 1.5}, "top_p", "less than or equal to 1"),
        (CHAT, {"top_k": -2}, "top_k", "greater than or equal to -1"),
        (CHAT, {"repetition_penalty": 0}, "repetition_penalty", "greater than 0"),
        (CHAT, {"max_tokens": 0}, "max_tokens", "greater than or equal to 1"),
        (CHAT, {"max_tokens": True}, "max_tokens", "integer"),
        (
            CHAT,
            {"use_beam_search": True},
            "use_beam_search",
            "is true, but any value other than false is not supported",
        ),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content", "a string or a list of parts"),
        (CHAT, {"logit_bias": dict.fromkeys(map(str, range(2000)), 1), "n": 200}, "logit_bias", "262144 in all"),
        (CHAT, {"min_tokens": 3}, "min_tokens", "at most 2"),
        (CHAT, {"n": 0}, "n", "greater than or equal to 1"),
        (CHAT, {"seed": 2**64}, "seed", "less than"),
        (CHAT, {"stop": [""]}, "stop[0]", "at least 1 character"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"logit_bias": {"49152": 1}}, "logit_bias", "49152"),
        (CHAT, {"logit_bias": {"the": 1}}, "logit_bias.the", "integer"),
        (CHAT, {"logit_bias": {"1": 101}}, "logit_bias.1", "100"),
        (CHAT, {"stop_token_ids": [-1]}, "stop_token_ids", "-1"),
        (CHAT, {"messages": []}, "messages", "at least 1"),
        (CHAT, {"messages": None}, "messages", "is required"),
        (CHAT, {"messages": [{"role": "king", "content": ""}]}, "messages[0].role", "'user'"),
        (CHAT, {"messages": [{"role": "user", "content": [AUDIO]}]}, "messages[0].content[0].type", "input_audio"),
        (CHAT, {"messages": [{"role": "user", "content": "word " * 9000}]}, "messages", "8192"),
        (CHAT, {"model": "org/tiny"}, "messages", "no chat template"),
        (CHAT, {"model": None}, "model", "small, org/tiny"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "cannot set"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function", "is required"),
        (CHAT, {"max_token": 5}, "max_token", "not supported"),
        (TEXT, {"best_of": 3}, "best_of", "not supported"),
        (TEXT, {"suffix": "end"}, "suffix", "not supported"),
        (TEXT, {"prompt": ""}, "prompt", "empty"),
        (TEXT, {"prompt": []}, "prompt", "empty"),
        (TEXT, {"prompt": [1, "a"]}, "prompt", "must be a string, a list of token ids"),
        (TEXT, {"prompt": [[1], [2, 49152]]}, "prompt[1]", "0 to 49151"),
        (TEXT, {"prompt": "x" * 5_000_000}, "prompt", "far past"),
        (TEXT, {"prompt": ["a"] * 200, "n": 2}, "prompt", "400 choices"),
        (TEXT, {"max_tokens": 0}, "max_tokens", "echo"),
    ],
)
def test_a_bad_field_is_named(http, base, change, param, cause, stream):
    error = error_of(http.post(base[0], json=base[1] | change | {"stream": stream}))
    assert error["param"] == param
    assert cause in error["message"]


@pytest.mark.parametrize("body", [b"", b'{"model":', b'{"top_p":NaN}', b"\xff", b"[" * 100_000])
def test_broken_json_is_a_400(http, body):
    assert error_of(http.post("/v1/completions", content=body))["code"] == "invalid_json"


def test_other_mistakes_are_openai_errors_too(http):
    assert error_of(http.post(TEXT[0], json=TEXT[1] | {"model": "gpt"}), 404)["code"] == "model_not_found"
    assert "must be an object" in error_of(http.post(TEXT[0], json=[]))["message"]
    assert error_of(http.post("/detokenize", json={"model": "small", "tokens": [2**70]}))["param"] == "tokens"
    assert "both prompt and messages" in error_of(http.post("/tokenize", json=CHAT[1] | {"prompt": "a"}))["message"]
    assert "far past" in error_of(http.post("/tokenize", json={"model": "small", "prompt": "x " * 10**6}))["message"]
    error_of(http.get("/v1/nothing"), 404)
    error_of(http.get(TEXT[0]), 405)


def test_input_that_asks_for_nothing_is_accepted(http):
    assert len(http.post(TEXT[0], json=TEXT[1] | {"n": 2.0, "best_of": 2, "stop": ""}).json()["choices"]) == 2
    assert http.post("/tokenize", json={"model": "small", "messages": CHAT[1]["messages"], "tools": []}).is_success
    assert http.head("/health").status_code == 200


def test_a_prompt_larger_than_the_pool_is_refused_and_the_next_is_served(http):
    body = {"model": "radix-16", "max_tokens": 1}
    assert error_of(http.post(TEXT[0], json=body | {"prompt": [5] * 200}))["code"] == "context_length_exceeded"
    assert http.post(TEXT[0], json=body | {"prompt": [5] * 127}).json()["usage"]["total_tokens"] == 128


@pytest.mark.parametrize(
    ("framing", "start"),
    [
        ("Content-Length: 9000000000", b"{"),
        ("Transfer-Encoding: chunked", (b"100000\r\n" + b" " * 2**20 + b"\r\n") * 8 + b"1\r\n \r\n"),
    ],
    ids=["declared", "chunked"],
)
def test_an_oversized_body_is_refused_before_it_ends(http, framing, start):
    with socket.create_connection((http.base_url.host, http.base_url.port), timeout=30) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\nHost: x\r\n{framing}\r\n\r\n".encode() + start)
        reply = connection.makefile("rb")
        assert b" 413 " in reply.readline()
        headers = dict(line.lower().split(b":", 1) for line in iter(reply.readline, b"\r\n"))
        assert "8388608 bytes" in json.loads(reply.read(int(headers[b"content-length"])))["error"]["message"]


def test_bad_requests_do_not_disturb_a_running_stream(client, http):
    options = {"model": "small", "prompt": "Once upon a time", "max_tokens": 40, "temperature": 0}
    text = ""
    for chunk in client.completions.create(**options, stream=True):
        text += chunk.choices[0].text
        error_of(http.post(TEXT[0], json=TEXT[1] | {"prompt": [10**6]}))
    assert text == client.completions.create(**options).choices[0].text
