"""SIGHUP to `endstop serve --config`. It goes through Ray's own declarative deployment, as `serve deploy` does.

The second test uses the model that the first has added.
"""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from tests.tiny import reference_greedy, save_checkpoint, sentencepiece_tokenizer, tiny_model
from tests.waiting import eventually

MODELS = [tiny_model("llama", vocab_size=len(sentencepiece_tokenizer()), num_hidden_layers=count) for count in (1, 2)]
BODY = {"prompt": [5, 6], "max_tokens": 24, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture
def change(server):
    """Applies a function's edits to the config file's `args`, and returns the server's last word on them."""
    path = server.log.with_name("config.yaml")

    def outcomes():
        return [line for line in server.log.read_text().splitlines() if line.startswith("The new config is")]

    def change(edit):
        document, count = yaml.safe_load(original := path.read_text()), len(outcomes())
        edit(document["applications"][0]["args"])
        path.write_text(yaml.safe_dump(document))
        server.process.send_signal(signal.SIGHUP)
        (outcome,) = eventually(lambda: outcomes()[count:], 300)
        if "refused" in outcome:
            path.write_text(original)
        return outcome

    return change


@contextlib.contextmanager
def asking(http, model):
    """Sends one request after another, and yields the list of their tokens or errors."""
    replies, is_over = [], threading.Event()

    def keep_asking():
        while not is_over.wait(0.2):
            reply = http.post("/v1/completions", json=BODY | {"model": model}).json()
            replies.append(reply.get("error") or reply["choices"][0]["token_ids"])
            assert http.get("/health").status_code == 200

    with ThreadPoolExecutor() as pool:
        work = pool.submit(keep_asking)
        try:
            yield replies
        finally:
            is_over.set()
    work.result()


def pids(server):
    return {each["deployment"]: each["pid"] for each in server.stats()["replicas"]}


def test_changes_restart_only_what_they_touch_and_lose_no_request(server, http, change, tmp_path):
    old, new = (str(save_checkpoint(tmp_path / str(index), model)) for index, model in enumerate(MODELS))
    old_tokens, new_tokens = (reference_greedy(model, [5, 6], 24) for model in MODELS)

    def add(args):
        args["models"] = [each for each in args["models"] if each["name"] != "embedder"]
        args["models"].append({"id": old, "name": "tiny", "threads": 1})
        args["strict_fields"] = True

    before = pids(server)
    del before["model-embedder"]
    assert change(add).endswith("serving small, vision, tiny.")
    assert "tiny" in http.post("/v1/embeddings", json={"model": "embedder", "input": "a"}).json()["error"]["message"]
    assert http.post("/v1/completions", json=BODY | {"model": "tiny", "unknown": 1}).status_code == 400

    first_pid = server.replica("tiny")["pid"]
    with asking(http, "tiny") as replies:
        assert "max_queued_requests" in change(lambda args: args.update(max_queued_requests=0))
        assert "cannot be served on" in change(lambda args: args["models"][0].update(adapters=[bad_adapter(tmp_path)]))
        assert "cannot make a pool" in change(lambda args: args["models"][-1].update(id=new, kv_cache_tokens=1 << 40))
        assert server.replica("tiny")["pid"] == first_pid
        assert replies == [old_tokens] * len(replies)
        pages = {"kv_store": {"dir": "pages"}, "prefill": {"min_prompt_tokens": 64}}
        assert "applied" in change(lambda args: args["models"][-1].update(id=new, **pages))
        eventually(lambda: new_tokens in replies)
    num_old = replies.count(old_tokens)
    assert replies == [old_tokens] * num_old + [new_tokens] * (len(replies) - num_old)
    assert pids(server).items() > before.items()


def test_a_prefill_pool_computes_long_prompts_and_is_not_missed_when_it_dies(server, http):
    def ask(first):
        prompt = [first, *range(10, 110)]
        reply = http.post("/v1/completions", json=BODY | {"model": "tiny", "prompt": prompt}).json()
        assert reply["choices"][0]["token_ids"] == reference_greedy(MODELS[1], prompt, 24)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    pool = server.replica("prefill")
    assert (pool["deployment"], ask(5), ask(5)) == ("prefill-tiny", 0, 96)
    assert server.metric("endstop_prefills_total", outcome="handed_over") == 1
    assert server.metric("endstop_kv_store_pages_total", outcome="read", role="model") == 6
    psutil.Process(pool["pid"]).kill()
    assert (ask(6), server.metric("endstop_prefills_total")) == (0, 2)
    assert server.metric("endstop_prefills_total", outcome="handed_over") == 1


def bad_adapter(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "IA3"}')
    (folder / "adapter_model.safetensors").touch()
    return {"name": "other", "id": str(folder)}
