"""The router's choices. tests/cluster has it at work in Ray."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from endstop.protocol.messages import Adapter
from endstop.stages.prefix_keys import prefix_keys
from graphs.routing import Router
from tests.engines.driving import request

PROMPT = tuple(range(128))
KEYS = prefix_keys(PROMPT, (), None)


class Replica:
    def __init__(self, name, keys):
        self.replica_id = name
        self.routing_stats = {} if keys is None else {"max_running": 16, "prefixes": keys}


@pytest.mark.parametrize(
    ("a", "b", "chosen"),
    [
        ((7, KEYS), (0, ()), "a"),
        ((8, KEYS), (0, ()), "b"),  # overloaded
        ((16, KEYS), (15, ()), "b"),  # its batch is full
        ((0, KEYS[:2]), (5, KEYS), "b"),  # the longer prefix
        ((5, ()), (0, ()), "b"),
        ((20, ()), (0, None), "a"),  # b could not load
        ((32, KEYS), (31, ()), "b"),
    ],
)
async def test_a_request_goes_to_its_prefix_unless_that_replica_is_overloaded(monkeypatch, a, b, chosen):
    assert await choice_of(new_router(monkeypatch, a, b)) == chosen


@pytest.mark.parametrize(("load", "chosen"), [(5, "b"), (8, "a")])
async def test_a_request_goes_to_its_adapter_unless_that_replica_is_overloaded(monkeypatch, load, chosen):
    router = new_router(monkeypatch, (0, ()), (load, ()))
    router.curr_replicas["b"].routing_stats["adapters"] = ["digest"]
    assert await choice_of(router, adapter=Adapter("name", "id", None, "digest", 8, 1)) == chosen


async def test_a_new_adapter_is_sent_to_one_replica_before_any_has_reported_it(monkeypatch):
    router, adapter = new_router(monkeypatch, (0, ()), (0, ())), Adapter("name", "id", None, "digest", 8, 1)
    assert {await choice_of(router, adapter=adapter, prefix_keys=()) for _ in range(4)} == {"a"}


async def choice_of(router, **changes):
    generation = replace(request(PROMPT, 1), **{"prefix_keys": KEYS} | changes)
    ranks = await router.choose_replicas([], SimpleNamespace(args=[generation], routing_context=SimpleNamespace()))
    ((best,), *_) = ranks
    return best.replica_id


def new_router(monkeypatch, a, b):
    """Each replica is given as its load and its prefixes."""

    def start(self):
        self._replicas = {"a": Replica("a", a[1]), "b": Replica("b", b[1])}
        self._replica_queue_len_cache = {}

    monkeypatch.setattr(Router.__base__, "__init__", start)
    router = Router()
    router._num_sent.update(a=a[0], b=b[0])
    router._reported = {"a": set(a[1]), "b": set(b[1] or ())}
    return router
