"""The stages as ingress sees them. Ray implements this in `deployments/ingress.py`, and one process in `local.py`."""

from collections.abc import AsyncGenerator, Collection
from typing import TYPE_CHECKING, Any, Protocol

from endstop.protocol.messages import ChoiceRequest, PoolingJob, TextChunk, Vectors

if TYPE_CHECKING:
    from endstop.stages.preprocess import Preprocessor
    from endstop.stages.response_store import ResponseStore


class Graph(Protocol):
    """Any call, those to the preprocessor and the store too, may raise `RequestError` or `ReplicaLostError`."""

    preprocessor: "Preprocessor"
    responses: "ResponseStore"

    def stream(self, choice: ChoiceRequest) -> AsyncGenerator[TextChunk, None]:
        """Runs one choice through its model and postprocess. Closing the generator aborts it."""

    async def pool(self, job: PoolingJob) -> Vectors: ...

    async def unavailable(self) -> list[str]:
        """Returns the names of the deployments that requests need and that have no replica answering."""

    async def stats(self) -> dict[str, Any]:
        """Returns the body of /stats."""

    async def metrics(self) -> bytes:
        """Returns the body of /metrics."""

    async def await_replacements(self, count: int, since: float, roles: Collection[str]) -> None:
        """Waits, up to a limit, until `count` replicas of those roles or models have started since a monotonic time."""
