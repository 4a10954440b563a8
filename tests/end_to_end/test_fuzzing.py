"""Schemathesis, on the server's own description of itself. SCHEMATHESIS_EXAMPLES makes the search longer."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, settings

MODELS = {"embeddings": "embedder", "classify": "classifier", "score": "ranker", "rerank": "ranker"}
EXAMPLES = int(os.environ.get("SCHEMATHESIS_EXAMPLES", 10))


@pytest.fixture
def description(server):
    config = schemathesis.Config.from_dict({"generation": {"mode": "all"}, "phases": {"coverage": {"enabled": False}}})
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json", config=config)


@schemathesis.pytest.from_fixture("description").parametrize()
@settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
def test_no_request_gets_a_5xx(case):
    if isinstance(case.body, dict):  # or nearly all would stop at a 404
        case.body["model"] = MODELS.get(case.path.removeprefix("/v1/"), "radix-16")
        if isinstance(case.body.get("n"), int) and 2 < case.body["n"] <= 256:
            case.body["n"] = 2
    response = case.call(timeout=120)
    assert response.status_code < 500, response.text
    assert b'"server_error"' not in response.content
