"""Fixtures for whichever `server` a folder's conftest.py starts."""

import httpx
import openai
import pytest

from tests.waiting import eventually


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=120)


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def replica(server):
    return server.replica


@pytest.fixture(scope="module")
def when_idle(replica):
    def idle(name):
        stats = replica(name)
        return stats["running"] + stats["waiting"] == 0 and stats

    return lambda name: eventually(lambda: idle(name))


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert (error.keys(), error["type"]) == ({"message", "type", "param", "code"}, "invalid_request_error")
    return error
