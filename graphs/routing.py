"""The Ray Serve request router, which picks the replica for each request. Every caller of a deployment runs one."""

import asyncio
import contextlib
import itertools
from collections import Counter
from typing import Any

from cachetools import TTLCache
from ray.exceptions import ActorDiedError, RayError
from ray.serve.request_router import PendingRequest, ReplicaID, RunningReplica

from deployments.feeds import FeedRequest
from deployments.ray_internals import RouterBase, close_connection
from endstop import tracing
from endstop.engines.fair_queue import FairGate, Ticket
from endstop.protocol.messages import Adapter, GenerationRequest, PoolingRequest
from endstop.stages.prefix_keys import PREFIX_LENGTHS

_REPORT_DELAY_S = 10  # a prefix that was sent to a replica shows up in that replica's own report within this time
_MAX_REMEMBERED = 1 << 16
_DEFAULT_BATCH_SIZE = 64  # until a replica has reported its own
_BATCHES_IN_FLIGHT = 2  # for each replica. Further requests wait here, where a new replica can still get them.
_LOAD_FACTOR, _LOAD_SLACK = 1.25, 8  # a replica is overloaded from FACTOR * the least load + SLACK on
# A match on less of the prompt is ignored, or a chat template's opening would draw every request to one replica.
_MIN_MATCH_SHARE = 0.25
_WATCH_PERIOD_S = 1.0


class Router(RouterBase):
    """Routes a generation to a replica with its prefix, or else with its adapter, unless that is overloaded.

    Other calls go by load. Replicas report what they hold through `record_routing_stats`, so all callers agree
    without knowing of each other.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._num_sent: Counter[ReplicaID] = Counter()  # by this caller, and not yet finished
        self._reported: dict[ReplicaID, frozenset[int]] = {}
        self._just_sent: TTLCache[tuple[ReplicaID, int | str], None] = TTLCache(_MAX_REMEMBERED, _REPORT_DELAY_S)
        self._last_turn: dict[ReplicaID, int] = {}  # when each replica was last given a new prefix
        self._turns = itertools.count(1)
        self._watches: set[asyncio.Task[None]] = set()
        self._capacity = 0
        self._gate = FairGate(lambda: self._capacity)
        self._tickets: dict[str, list[Ticket]] = {}  # by Ray's id, which a request's choices share

    async def route(self, pending_request: PendingRequest, is_retry: bool) -> RunningReplica:
        """Holds a generation back, in fair order, while the replicas have enough of this caller's."""
        request = next(iter(pending_request.args), None)
        if not isinstance(request, GenerationRequest):
            return await super().route(pending_request, is_retry)
        with tracing.begin("route", request.traceparent, {"endstop.choice": request.request_id}):
            ticket = await self._gate.enter(request.share)
            try:
                replica = await super().route(pending_request, is_retry)
            except BaseException:
                self._gate.leave(ticket)
                raise
        self._tickets.setdefault(pending_request.metadata.internal_request_id, []).append(ticket)
        return replica

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Returns the candidate replicas in ranks, best first.

        Ray takes the shortest queue of the first rank that answers. With no candidates, it asks again shortly.
        """
        await asyncio.sleep(0)  # lets the request that was routed just before this one be counted as sent
        replicas = self._usable_replicas()
        if pending_request is None:
            return [replicas]
        pending_request.routing_context.should_backoff = True
        request = next(iter(pending_request.args), None)
        if isinstance(request, FeedRequest):  # any other replica ends it at once
            return [[each for each in replicas if each.replica_id.unique_id == request.replica] or replicas]
        if isinstance(request, GenerationRequest | PoolingRequest):  # any other replica refuses it at once
            replicas = [it for it in replicas if it.routing_stats.get("model_key") == request.model_key] or replicas
        if not isinstance(request, GenerationRequest):
            return [replicas]
        replicas = [
            each for each in replicas if self._num_sent[each.replica_id] < _BATCHES_IN_FLIGHT * _batch_size(each)
        ] or replicas
        if len(replicas) < 2:
            return [replicas]
        best = self._choose_replica(replicas, request)
        self._just_sent.update({(best.replica_id, key): None for key in request.prefix_keys})
        if request.adapter:
            self._just_sent[best.replica_id, request.adapter.digest] = None
        return [[best], [each for each in replicas if each is not best]]

    def on_send_request(self, replica_id: ReplicaID) -> None:
        super().on_send_request(replica_id)
        self._num_sent[replica_id] += 1

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._num_sent -= Counter([replica_id])  # which also drops the replicas that have none left
        if tickets := self._tickets.get(internal_request_id):
            self._gate.leave(tickets.pop())
            if not tickets:
                del self._tickets[internal_request_id]

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        before = dict(self.curr_replicas)
        super().update_replicas(replicas)
        self._reported = {each.replica_id: frozenset(each.routing_stats.get("prefixes", ())) for each in replicas}
        for replica_id in before.keys() - self.curr_replicas.keys():
            self._forget(before[replica_id])
        self._capacity = _BATCHES_IN_FLIGHT * sum(map(_batch_size, self._usable_replicas()))
        self._gate.admit()

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        if replica := self.curr_replicas.get(replica_id):
            self._forget(replica)
        super().on_replica_actor_died(replica_id)

    def _usable_replicas(self) -> list[RunningReplica]:
        """A replica whose model failed to load reports nothing. It is used only as a last resort, to tell the cause."""
        replicas = list(self.curr_replicas.values())
        return [each for each in replicas if each.routing_stats] or replicas

    def _choose_replica(self, replicas: list[RunningReplica], request: GenerationRequest) -> RunningReplica:
        loads = {each: self._load(each.replica_id) for each in replicas}
        least = min(loads.values())
        matches = {
            each: self._match_length(each.replica_id, request.prefix_keys)
            for each, load in loads.items()
            if load < _LOAD_FACTOR * least + _LOAD_SLACK and not least < _batch_size(each) <= load
        }
        best = max(matches, key=lambda each: (matches[each], -loads[each]))
        if matches[best] >= _MIN_MATCH_SHARE * len(request.prompt_ids):
            return best
        if request.adapter and (holders := [each for each in matches if self._has_adapter(each, request.adapter)]):
            return min(holders, key=lambda each: loads[each])
        # Replicas that are about as busy take new prefixes in turn, which fills their pools evenly.
        idlest = (each for each in matches if loads[each] <= least + 1)
        best = min(idlest, key=lambda each: self._last_turn.get(each.replica_id, 0))
        self._last_turn[best.replica_id] = next(self._turns)
        return best

    def _load(self, replica_id: ReplicaID) -> int:
        """Returns a replica's open requests. Its own count has every caller's, but lags behind ours in a burst."""
        return max(self._num_sent[replica_id], self.replica_queue_len_cache.get(replica_id) or 0)

    def _match_length(self, replica_id: ReplicaID, keys: tuple[int, ...]) -> int:
        """Returns how many of the prompt's tokens the replica probably has cached."""
        reported = self._reported.get(replica_id, frozenset())
        for length, key in reversed(list(zip(PREFIX_LENGTHS, keys, strict=False))):
            if key in reported or (replica_id, key) in self._just_sent:
                return length
        return 0

    def _has_adapter(self, replica: RunningReplica, adapter: Adapter) -> bool:
        is_reported = adapter.digest in replica.routing_stats.get("adapters", ())
        return is_reported or (replica.replica_id, adapter.digest) in self._just_sent

    def _forget(self, replica: RunningReplica) -> None:
        self._last_turn.pop(replica.replica_id, None)
        watch = asyncio.ensure_future(self._disconnect_when_dead(replica), loop=self.event_loop)
        self._watches.add(watch)
        watch.add_done_callback(self._watches.discard)

    async def _disconnect_when_dead(self, replica: RunningReplica) -> None:
        """Watches a removed replica while it has calls of ours, and closes the connection if it is dead.

        A node that loses power resets no connection, and the calls to it would wait in silence. A replica that is only
        draining keeps its calls until they end.
        """
        while self._num_sent[replica.replica_id]:
            with contextlib.suppress(RayError):
                try:
                    await replica.get_queue_len(deadline_s=_WATCH_PERIOD_S)
                except ActorDiedError:
                    await close_connection(replica)
                    return
            await asyncio.sleep(_WATCH_PERIOD_S)


def _batch_size(replica: RunningReplica) -> int:
    return int(replica.routing_stats.get("max_running", _DEFAULT_BATCH_SIZE))
