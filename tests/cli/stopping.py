"""How any `endstop serve` must end."""

import httpx
import openai
import psutil

from tests.waiting import eventually


def assert_no_survivor(family):
    survivors = psutil.wait_procs(family, timeout=30)[1]
    assert [child for child in survivors if child.status() != psutil.STATUS_ZOMBIE] == []


def check_a_signal_lets_streams_finish(server, model):
    family = server.process.children(recursive=True)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0)
    options = {"prompt": "one", "max_tokens": 200, "n": 32, "stream": True, "extra_body": {"ignore_eos": True}}
    stream = client.completions.create(model=model, **options)
    server.process.terminate()
    assert eventually(lambda: httpx.get(f"{server.url}/health", trust_env=False).json()["status"] == "draining")
    assert [chunk.choices[0].finish_reason for chunk in stream].count("length") == 32
    assert server.process.wait(120) == 0
    _, after = server.log.read_text().split("Shutting down.\n")
    # A replica that had only just started may still report that. Ray's own complaints must not follow.
    assert [line for line in after.splitlines() if not ("ServeReplica" in line and " INFO " in line)] == []
    assert_no_survivor(family)
