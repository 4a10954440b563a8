"""Decides whose request starts next. Both engines, the poolers and the router all queue by it."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from endstop.protocol.messages import Share

T = TypeVar("T", bound=Hashable)

# A running item counts as this many tokens that are still to come. Else, when many places fell free at once, they would
# all go to the tenant that is a little behind.
_TOKENS_AHEAD = 128


@dataclass(eq=False, slots=True)
class _Tenant(Generic[T]):
    weight: float = 1.0
    served: float = 0.0  # tokens, over its weight
    num_running: int = 0
    num_waiting: int = 0
    running: dict[str, dict[T, None]] = field(default_factory=dict)  # by group, oldest first
    waiting: dict[int, OrderedDict[str, OrderedDict[T, None]]] = field(default_factory=dict)  # by priority and group

    @property
    def rank(self) -> float:
        return self.served + _TOKENS_AHEAD * self.num_running / self.weight


class FairQueue(Generic[T]):
    """Holds the waiting items in fair order, and knows the running ones. Its length is the number that wait.

    Among tenants, the next is the one with the fewest tokens served for its weight: the virtual token counter of Sheng
    et al., "Fairness in Serving Large Language Models". Within a tenant the lowest priority goes first. Within that,
    groups take turns, so that one request's many choices do not hold up the next request.
    """

    def __init__(self) -> None:
        self._tenants: dict[str, _Tenant[T]] = {}
        self._waiting: dict[T, Share] = {}
        self._running: dict[T, Share] = {}
        self._virtual_time = 0.0  # how far a tenant can have been served without taking from another
        self._promised: T | None = None  # the item that `make_way` has made way for

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[T]:
        """Yields the waiting items, but not in their order."""
        return iter(self._waiting)

    def __contains__(self, item: T) -> bool:
        return item in self._waiting

    @property
    def num_running(self) -> int:
        return len(self._running)

    def add(self, item: T, share: Share) -> None:
        tenant = self._tenants.setdefault(share.tenant, _Tenant())
        tenant.weight = share.weight
        if not tenant.waiting:  # it saves up no credit while it asks for less than its share
            tenant.served = max(tenant.served, self._virtual_time)
        tenant.waiting.setdefault(share.priority, OrderedDict()).setdefault(share.group, OrderedDict())[item] = None
        tenant.num_waiting += 1
        self._waiting[item] = share

    def add_running(self, item: T, share: Share) -> None:
        """Adds an item that takes no turn."""
        tenant = self._tenants.setdefault(share.tenant, _Tenant(share.weight))
        tenant.running.setdefault(share.group, {})[item] = None
        tenant.num_running += 1
        self._running[item] = share

    def peek(self) -> T:
        """Returns the item that should start next."""
        return next(self.next_in_line()) if self._promised is None else self._promised

    def next_in_line(self) -> Iterator[T]:
        """Yields the items of the tenant and the priority whose turn it is, group after group."""
        tenant = min((each for each in self._tenants.values() if each.waiting), key=lambda each: each.rank)
        groups = tenant.waiting[min(tenant.waiting)]
        for is_running in (False, True):  # a group that has nothing running goes first
            for group, items in groups.items():
                if (group in tenant.running) == is_running:
                    yield from items

    def start(self, item: T) -> None:
        """Makes a waiting item a running one, and sends its group to the back."""
        self.add_running(item, share := self._unqueue(item))
        tenant = self._tenants[share.tenant]
        if share.group in (groups := tenant.waiting.get(share.priority, OrderedDict())):
            groups.move_to_end(share.group)
        self._virtual_time = max(self._virtual_time, tenant.served)

    def put_back(self, item: T) -> None:
        """Makes a running item the first of its group, and that the first of its tenant's at that priority."""
        share = self._stop(item)
        self.add(item, share)
        groups = self._tenants[share.tenant].waiting[share.priority]
        groups.move_to_end(share.group, last=False)
        groups[share.group].move_to_end(item, last=False)

    def remove(self, item: T) -> Share:
        return self._unqueue(item) if item in self._waiting else self._stop(item)

    def charge(self, item: T, num_tokens: int) -> None:
        """Counts tokens that were computed for a running item."""
        tenant = self._tenants[self._running[item].tenant]
        tenant.served += num_tokens / tenant.weight
        if tenant.num_waiting == len(self._waiting):  # no other tenant waits, so this is no debt to anyone
            self._virtual_time = max(self._virtual_time, tenant.served)

    def make_way(self) -> T | None:
        """Returns a running item that should give up its place to the next one, which then stays next. Or else None.

        That is so if the next one's tenant has nothing running and another has several, or if its group has nothing
        running and another of the tenant's has most of the places.
        """
        item = self.peek()
        share = self._waiting[item]
        tenant = self._tenants[share.tenant]
        if share.group in tenant.running:
            return None
        if tenant.running:
            crowd = max(tenant.running.values(), key=len)
            is_hogging = len(crowd) > max(1, len(self._running) / 2)
            if not is_hogging or self._running[next(iter(crowd))].priority < share.priority:
                return None
        elif others := [each for each in self._tenants.values() if each.num_running > 1]:
            groups = max(others, key=lambda each: each.num_running / each.weight).running.values()
            crowd = max(reversed(groups), key=lambda items: (self._running[next(iter(items))].priority, len(items)))
        else:
            return None
        self._promised = item
        return next(reversed(crowd))

    def _unqueue(self, item: T) -> Share:
        share = self._waiting.pop(item)
        self._tenants[share.tenant].num_waiting -= 1
        by_priority = self._tenants[share.tenant].waiting
        groups = by_priority[share.priority]
        del groups[share.group][item]
        if not groups[share.group]:
            del groups[share.group]
        if not groups:
            del by_priority[share.priority]
        if item == self._promised:
            self._promised = None
        return share

    def _stop(self, item: T) -> Share:
        share = self._running.pop(item)
        tenant = self._tenants[share.tenant]
        tenant.num_running -= 1
        del tenant.running[share.group][item]
        if not tenant.running[share.group]:
            del tenant.running[share.group]
        return share


Ticket = asyncio.Future[None]


class FairGate:
    """Lets a bounded number of tasks through at a time, in a `FairQueue`'s order.

    It cannot take a place back. So a task for which an engine would make way passes beyond the bound.
    """

    def __init__(self, capacity: Callable[[], int]) -> None:
        self._capacity = capacity
        self._queue: FairQueue[Ticket] = FairQueue()

    async def enter(self, share: Share, num_tokens: int = 0) -> Ticket:
        """Waits for a place, which is held until its ticket is given to `leave`."""
        ticket: Ticket = asyncio.get_running_loop().create_future()
        self._queue.add(ticket, share)
        self.admit()
        try:
            await ticket
        except asyncio.CancelledError:
            self.leave(ticket)
            raise
        self._queue.charge(ticket, num_tokens)
        return ticket

    def leave(self, ticket: Ticket) -> None:
        self._queue.remove(ticket)
        self.admit()

    def admit(self) -> None:
        """Lets through as many as there is room for. Call it when the capacity may have grown."""
        queue, capacity = self._queue, self._capacity()
        while queue and (queue.num_running < capacity or queue.make_way()):
            queue.start(ticket := queue.peek())
            if not ticket.cancelled():
                ticket.set_result(None)
