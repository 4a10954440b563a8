"""A `FairQueue` in the place of the queue in which vLLM's scheduler keeps its waiting requests."""

from collections.abc import Iterable, Iterator
from typing import Any

from endstop.engines.fair_queue import FairQueue
from endstop.protocol.messages import Share

Request = Any  # vLLM's


class FairRequestQueue:
    """Has the methods of vLLM's `RequestQueue`. A request that is taken out counts as running until it is put back."""

    def __init__(self) -> None:
        self.fair: FairQueue[Request] = FairQueue()

    def __len__(self) -> int:
        return len(self.fair)

    def __iter__(self) -> Iterator[Request]:
        return iter(self.fair)

    def expect(self, request: Request, share: Share) -> None:
        """Call it before vLLM gets the request, which may then go to a queue that vLLM has for KV connectors."""
        self.fair.add_running(request, share)

    def add_request(self, request: Request) -> None:
        self.fair.add(request, self.fair.remove(request))

    def peek_request(self) -> Request:
        return self.fair.peek()

    def pop_request(self) -> Request:
        self.fair.start(request := self.fair.peek())
        return request

    def prepend_request(self, request: Request) -> None:
        self.fair.put_back(request)

    def prepend_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.fair.put_back(request)

    def remove_request(self, request: Request) -> None:
        self.remove_requests([request])

    def remove_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request in self.fair:
                self.fair.add_running(request, self.fair.remove(request))
