from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.tiny import reference_greedy, reference_logits

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "one two three four one two three four one two three four\n" * 3 + "one two three four one two three four"
STEM = "The history of the printing press begins in the fifteenth century, when a goldsmith in the city of Mainz"
PROMPTS = [STEM + " built", STEM + " borrowed money to", "def fibonacci(n):", "Dear diary,", STEM, "1, 2, 3,"]
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def greedy_references(small_reference, small_tokenizer):
    return [reference_greedy(small_reference, small_tokenizer.encode(prompt), 40) for prompt in PROMPTS]


def complete(client, prompt="Once upon a time", model="small", extra=None, **options):
    options = {"max_tokens": 12, "temperature": 0} | options
    return client.completions.create(model=model, prompt=prompt, extra_body=IDS | (extra or {}), **options)


@pytest.mark.parametrize("model", ["radix-1", "radix-16", "chunk-1", "chunk-16"])
def test_greedy_tokens_equal_transformers_under_preemption(client, when_idle, greedy_references, model):
    before = when_idle(model)
    for _ in range(2):  # the second time, over whatever the first left in the cache
        reply = complete(client, PROMPTS, model, {"ignore_eos": True}, max_tokens=40)
        assert [choice.token_ids for choice in reply.choices] == greedy_references
    after = when_idle(model)
    assert after["preemptions"] > before["preemptions"]
    assert after["kv"]["free"] + after["kv"]["cached"] == after["kv"]["total"]
    assert (after["kv"]["cached"] > 0) == model.startswith("radix")


def test_chat_equals_transformers(client, small_reference, small_tokenizer):
    prompt_ids = small_tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    expected = reference_greedy(small_reference, prompt_ids, 8)
    reply = client.chat.completions.create(model="small", messages=QUESTION, temperature=0, max_completion_tokens=8)
    assert reply.choices[0].message.content == small_tokenizer.decode(expected, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt_ids), 8)


def test_a_reply_ends_at_the_end_token_unless_told_otherwise(client):
    def ending(**extra):
        options = {"temperature": 0, "max_tokens": 6, "logit_bias": {2: 100}, "extra_body": extra}
        reply = client.chat.completions.create(model="small", messages=QUESTION, **options)
        return reply.choices[0].finish_reason, reply.usage.completion_tokens, bool(reply.choices[0].message.content)

    assert ending() == ("stop", 1, False)
    assert ending(min_tokens=3) == ("stop", 4, True)
    assert ending(ignore_eos=True) == ("length", 6, False)
    assert ending(ignore_eos=True, skip_special_tokens=False) == ("length", 6, True)


@pytest.mark.parametrize("seed", range(4))
def test_streamed_text_equals_unstreamed_text(client, seed):
    messages = [{"role": "user", "content": "Repeat: 你好，世界 🦜🦜 naïve"}]
    options = {"model": "small", "messages": messages, "seed": seed, "n": 3, "max_tokens": 30, "stop": ["e t", "!!"]}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert [(each.message.content, each.finish_reason) for each in streamed.choices] == [
        (each.message.content, each.finish_reason) for each in whole.choices
    ]
    assert streamed.usage.total_tokens == whole.usage.total_tokens


def test_characters_that_span_tokens_stream_whole(client, small_tokenizer):
    line = "The cat: 猫 🦜\n"
    assert len(small_tokenizer.encode("🦜")) > 1
    options = {"prompt": line * 6, "max_tokens": 2 * len(small_tokenizer.encode(line))}
    streamed = "".join(chunk.choices[0].text for chunk in complete(client, stream=True, **options))
    assert streamed == complete(client, **options).choices[0].text == line * 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_inside_tokens_ends_the_text_and_the_engine(client, when_idle, stream):
    def text(stop, max_tokens):
        reply = complete(
            client, COUNTING, stop=[stop], max_tokens=max_tokens, stream=stream, extra={"ignore_eos": True}
        )
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        return "".join(choice.text for choice in choices).strip(), choices[-1].finish_reason

    before = when_idle("small")["generated_tokens"]
    assert text("wo thr", 4000) == ("one t", "stop")
    assert when_idle("small")["generated_tokens"] - before < 500
    assert text("wo thx", 4) == ("one two three four", "length")
    assert text("wo thx", 2) == ("one two", "length")


def test_stop_token_ids_end_the_reply(client):
    (free,) = complete(client).choices
    (stopped,) = complete(client, extra={"stop_token_ids": [free.token_ids[3]]}).choices
    assert (stopped.token_ids, stopped.finish_reason) == (free.token_ids[:4], "stop")
    assert stopped.text == complete(client, max_tokens=3).choices[0].text


def test_a_seed_repeats_and_choices_differ(client):
    def texts(**options):
        return [choice.text for choice in complete(client, temperature=1, n=3, **options).choices]

    assert texts(seed=7) == texts(seed=7) != texts(seed=70)
    assert len(set(texts(seed=7))) == 3
    assert texts() != texts()


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_each_filter_can_narrow_sampling_to_greedy(client, narrowing):
    assert complete(client, temperature=2, extra=narrowing).choices[0].text == complete(client).choices[0].text


def test_penalties_reach_the_engine(client, small_reference, small_tokenizer):
    expected = reference_greedy(small_reference, small_tokenizer.encode(COUNTING), 12, repetition_penalty=1.8)
    assert (
        complete(client, COUNTING, extra={"repetition_penalty": 1.8, "ignore_eos": True}).choices[0].token_ids
        == expected
    )
    plain = complete(client, max_tokens=60).choices[0].token_ids
    for penalty in ("presence_penalty", "frequency_penalty"):
        assert len(set(complete(client, max_tokens=60, **{penalty: 2}).choices[0].token_ids)) > len(set(plain))


def test_token_ids_and_batches_are_prompts_too(client, small_tokenizer):
    texts = PROMPTS[2:4]
    ids = [small_tokenizer.encode(text) for text in texts]
    solo = [complete(client, text).choices[0].text for text in texts]
    assert complete(client, ids[0]).choices[0].text == solo[0]
    reply = complete(client, ids, n=2)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate([solo[0]] * 2 + [solo[1]] * 2))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 48)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echoed_logprobs_equal_transformers(client, small_reference, small_tokenizer, max_tokens):
    (choice,) = complete(client, STEM, echo=True, logprobs=2, max_tokens=max_tokens).choices
    token_ids = small_tokenizer.encode(STEM) + choice.token_ids
    expected = reference_logits(small_reference, token_ids).log_softmax(-1)
    logprobs = choice.logprobs
    assert choice.text == "".join(logprobs.tokens) == small_tokenizer.decode(token_ids)
    assert logprobs.text_offset == [len("".join(logprobs.tokens[:index])) for index in range(len(token_ids))]
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
    assert logprobs.token_logprobs[1:] == pytest.approx(
        expected[range(len(token_ids) - 1), token_ids[1:]].tolist(), abs=1e-3
    )
    assert [max(top.values()) for top in logprobs.top_logprobs[1:]] == pytest.approx(
        expected[:-1].amax(-1).tolist(), abs=1e-3
    )


def test_chat_logprobs_spell_the_reply(client):
    options = {
        "model": "small",
        "messages": QUESTION,
        "max_tokens": 5,
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 3,
    }
    (choice,) = client.chat.completions.create(**options).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert all(len(each.top_logprobs) == 3 and each.top_logprobs[0].logprob == each.logprob for each in entries)
    chunks = [chunk.choices[0].logprobs for chunk in client.chat.completions.create(**options, stream=True)]
    assert [entry.token for chunk in chunks if chunk for entry in chunk.content] == [entry.token for entry in entries]


def test_usage_counts_cached_tokens(client):
    def cached(model):
        return complete(
            client, list(range(500, 540)), model, max_tokens=1, n=2
        ).usage.prompt_tokens_details.cached_tokens

    assert [cached(model) for model in ("small", "small", "chunk-16", "chunk-16")] == [0, 32, 0, 0]


def test_usage_follows_the_finish_in_a_chunk_of_its_own(client):
    *_, finish, last = complete(client, stream=True, stream_options={"include_usage": True})
    assert (finish.choices[0].finish_reason, finish.usage) == ("length", None)
    assert (last.choices, last.usage.completion_tokens) == ([], 12)


def test_defaults_come_from_the_model(client):
    def sample(**extra):
        reply = client.completions.create(model="org/tiny", prompt="one", extra_body=IDS | {"ignore_eos": True} | extra)
        assert reply.usage.total_tokens == 256  # max_tokens is what the context leaves
        return reply.choices[0].token_ids

    assert sample() == sample() != sample(top_k=-1)  # its generation_config.json has top_k: 1


def test_surplus_logits_are_never_sampled(client, tiny_vocabulary):
    reply = complete(client, "one", "org/tiny", {"top_k": 0, "ignore_eos": True}, temperature=2, max_tokens=200, n=4)
    assert max(max(choice.token_ids) for choice in reply.choices) < tiny_vocabulary.size


def test_nulls_text_parts_and_echoed_messages_are_accepted(client, http):
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    def ask(messages, **fields):
        response = http.post(
            "/v1/chat/completions", json={"model": "small", "messages": messages, "max_tokens": 4, "seed": 0} | fields
        )
        assert response.status_code == 200, response.text
        return response.json()["choices"], response.json()["usage"]["prompt_tokens"]

    earlier = client.chat.completions.create(model="small", messages=QUESTION, max_tokens=3).choices[0].message
    plain = [{"role": "system", "content": "Be\nbrief."}, {"role": "assistant", "content": earlier.content}, *QUESTION]
    fancy = [
        {"role": "system", "content": parts("Be", "brief.")},
        earlier.model_dump() | {"content": parts(earlier.content)},
        *QUESTION,
    ]
    assert ask(fancy, temperature=None, tool_choice=None, tools=[], user="me", stop=None) == ask(plain)


def test_200_warm_streams_ask_the_registry_nothing(client, server):
    before = server.stats()["registry"]
    with ThreadPoolExecutor(32) as pool:
        streams = list(
            pool.map(lambda index: list(complete(client, f"{index}", max_tokens=2, stream=True)), range(200))
        )
    assert all(stream[-1].choices[0].finish_reason for stream in streams)
    assert server.stats()["registry"] == before
