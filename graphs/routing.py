"""Which replica gets a request. One of these runs in every caller of a deployment."""

import asyncio
import contextlib
import itertools
from collections import Counter
from typing import Any

from cachetools import TTLCache
from ray.exceptions import ActorDiedError, RayError
from ray.serve.request_router import PendingRequest, ReplicaID, RunningReplica

from deployments.ray_internals import RouterBase, close_connection
from endstop.protocol.messages import GenerationRequest
from endstop.stages.prefix_keys import PREFIX_LENGTHS

_NEWS_DELAY_S = 10  # by when a replica's own report has a prefix that was sent to it
_MAX_REMEMBERED = 1 << 16
_USUAL_BATCH = 64  # until a replica has reported its own
_BATCHES_SENT = 2  # to one replica. The rest wait here, where a new replica can still get them.
_LOAD_FACTOR, _LOAD_SLACK = 1.25, 8  # a replica is overloaded past that many times the least load, and so many more
_WORTHWHILE_SHARE = 0.25  # of a prompt. A chat template's opening must not draw every request to one replica.
_WATCH_PERIOD_S = 1.0


class Router(RouterBase):
    """Sends a generation to the replica with its longest prefix unless that is overloaded, and the rest by load.

    Replicas report their prefixes through `record_routing_stats`, so all callers agree without knowing of each other.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._num_sent: Counter[ReplicaID] = Counter()  # by this caller, and not yet finished
        self._reported: dict[ReplicaID, frozenset[int]] = {}
        self._just_sent: TTLCache[tuple[ReplicaID, int], None] = TTLCache(_MAX_REMEMBERED, _NEWS_DELAY_S)
        self._last_turn: dict[ReplicaID, int] = {}  # at taking a new prefix
        self._turns = itertools.count(1)
        self._watches: set[asyncio.Task[None]] = set()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ray takes the shortest queue of the first rank that answers. With no ranks, it asks again shortly."""
        await asyncio.sleep(0)  # so that the request chosen for just before this one is counted
        replicas = list(self.curr_replicas.values())
        # A model's replica that could not load reports nothing. It is asked only if there is no other, for the cause.
        replicas = [each for each in replicas if each.routing_stats] or replicas
        if pending_request is None:
            return [replicas]
        pending_request.routing_context.should_backoff = True
        request = next(iter(pending_request.args), None)
        if not isinstance(request, GenerationRequest):
            return [replicas]
        replicas = [each for each in replicas if self._num_sent[each.replica_id] < _BATCHES_SENT * _batch(each)]
        if len(replicas) < 2:
            return [replicas]
        best = self._best(replicas, request)
        self._just_sent.update({(best.replica_id, key): None for key in request.prefix_keys})
        return [[best], [each for each in replicas if each is not best]]

    def on_send_request(self, replica_id: ReplicaID) -> None:
        super().on_send_request(replica_id)
        self._num_sent[replica_id] += 1

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._num_sent -= Counter([replica_id])  # which also drops the replicas that have none left

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        before = dict(self.curr_replicas)
        super().update_replicas(replicas)
        self._reported = {each.replica_id: frozenset(each.routing_stats.get("prefixes", ())) for each in replicas}
        for replica_id in before.keys() - self.curr_replicas.keys():
            self._forget(before[replica_id])

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        if replica := self.curr_replicas.get(replica_id):
            self._forget(replica)
        super().on_replica_actor_died(replica_id)

    def _best(self, replicas: list[RunningReplica], request: GenerationRequest) -> RunningReplica:
        loads = {each: self._load(each.replica_id) for each in replicas}
        least = min(loads.values())
        matches = {
            each: self._match(each.replica_id, request.prefix_keys)
            for each, load in loads.items()
            if load < _LOAD_FACTOR * least + _LOAD_SLACK and not least < _batch(each) <= load
        }
        best = max(matches, key=lambda each: (matches[each], -loads[each]))
        if matches[best] >= _WORTHWHILE_SHARE * len(request.prompt_ids):
            return best
        # Replicas that are about as busy take new prefixes in turn, which fills their pools evenly.
        idlest = (each for each in matches if loads[each] <= least + 1)
        best = min(idlest, key=lambda each: self._last_turn.get(each.replica_id, 0))
        self._last_turn[best.replica_id] = next(self._turns)
        return best

    def _load(self, replica_id: ReplicaID) -> int:
        """The replica's own count has every caller's requests, but lags in a burst."""
        return max(self._num_sent[replica_id], self.replica_queue_len_cache.get(replica_id) or 0)

    def _match(self, replica_id: ReplicaID, keys: tuple[int, ...]) -> int:
        """How many of the prompt's tokens the replica has."""
        reported = self._reported.get(replica_id, frozenset())
        for length, key in reversed(list(zip(PREFIX_LENGTHS, keys, strict=False))):
            if key in reported or (replica_id, key) in self._just_sent:
                return length
        return 0

    def _forget(self, replica: RunningReplica) -> None:
        self._last_turn.pop(replica.replica_id, None)
        watch = asyncio.ensure_future(self._hang_up_when_dead(replica), loop=self.event_loop)
        self._watches.add(watch)
        watch.add_done_callback(self._watches.discard)

    async def _hang_up_when_dead(self, replica: RunningReplica) -> None:
        """A node that loses power resets no connection, and the calls to it would wait in silence.

        A replica that is only draining keeps its calls until they end.
        """
        while self._num_sent[replica.replica_id]:
            with contextlib.suppress(RayError):
                try:
                    await replica.get_queue_len(deadline_s=_WATCH_PERIOD_S)
                except ActorDiedError:
                    await close_connection(replica)
                    return
            await asyncio.sleep(_WATCH_PERIOD_S)


def _batch(replica: RunningReplica) -> int:
    return int(replica.routing_stats.get("max_running", _USUAL_BATCH))
