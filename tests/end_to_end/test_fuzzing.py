"""Schemathesis, on the server's own description of itself. SCHEMATHESIS_EXAMPLES makes the search longer."""

import os
from collections import Counter

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings

MODELS = {"embeddings": "embedder", "classify": "classifier", "score": "ranker", "rerank": "ranker"}
EXAMPLES = int(os.environ.get("SCHEMATHESIS_EXAMPLES", 6))


def test_no_request_gets_a_5xx(server):
    statuses = Counter()

    def check(case):
        if isinstance(case.body, dict):  # or nearly all would stop at a 404
            case.body["model"] = MODELS.get(case.path.removeprefix("/v1/"), "radix-16")
            if isinstance(case.body.get("n"), int) and 2 < case.body["n"] <= 256:
                case.body["n"] = 2
        response = case.call(timeout=120)
        assert response.status_code < 500, response.text
        assert b'"server_error"' not in response.content
        statuses[response.status_code] += 1

    search = settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    for operation in schemathesis.openapi.from_url(f"{server.url}/openapi.json").get_all_operations():
        for mode in schemathesis.GenerationMode if operation.ok().body else [schemathesis.GenerationMode.POSITIVE]:
            search(given(operation.ok().as_strategy(generation_mode=mode))(check))()
    print(statuses)
    assert min(statuses[200], statuses[400]) > EXAMPLES
