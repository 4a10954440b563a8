"""The bodies that the embedding, classification and scoring routes return, and how vectors become them."""

import base64
import time
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from endstop.api.fields import Omitted
from endstop.api.pooling.requests import ClassifyRequest, EmbeddingRequest, RerankRequest, ScoreRequest
from endstop.protocol.errors import RequestError
from endstop.protocol.messages import PoolingJob, Vectors


class PoolingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class PoolingReply(BaseModel):
    id: str
    object: Literal["list"] = "list"
    created: int
    model: str
    usage: PoolingUsage
    truncated: list[int] = Field(description="The indices of the inputs that were cut to fit.")


class Embedding(BaseModel):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str


class EmbeddingReply(PoolingReply):
    data: list[Embedding]


class Classification(BaseModel):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class ClassifyReply(PoolingReply):
    data: list[Classification]


class Score(BaseModel):
    object: Literal["score"] = "score"
    index: int
    score: float


class ScoreReply(PoolingReply):
    data: list[Score]


class Ranked(BaseModel):
    index: int
    relevance_score: float
    document: Omitted[dict[str, Any]] = None


class RerankReply(PoolingReply):
    results: list[Ranked]


def write_embeddings(body: EmbeddingRequest, job: PoolingJob, vectors: Vectors) -> EmbeddingReply:
    shared = _shared_fields(job, vectors)
    if body.normalize is False and job.is_normalised:
        raise RequestError("normalize is false, but normalising is this model's own last layer.", "normalize")
    vectors = vectors[:, : body.dimensions]
    if body.normalize or (body.dimensions and job.is_normalised):
        vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))
    is_packed = body.encoding_format == "base64"
    rows = (
        [base64.b64encode(row.tobytes()).decode() for row in vectors.astype("<f4")] if is_packed else vectors.tolist()
    )
    return EmbeddingReply(data=[Embedding(index=index, embedding=row) for index, row in enumerate(rows)], **shared)


def write_classes(body: ClassifyRequest, job: PoolingJob, logits: Vectors) -> ClassifyReply:
    data = [
        Classification(index=index, label=job.labels[row.argmax()], probs=row.tolist(), num_classes=len(row))
        for index, row in enumerate(_scores(job, logits, body.use_activation))
    ]
    return ClassifyReply(data=data, **_shared_fields(job, logits))


def write_scores(body: ScoreRequest, job: PoolingJob, logits: Vectors) -> ScoreReply:
    scores = _scores(job, logits, body.use_activation)[:, 0].tolist()
    return ScoreReply(
        data=[Score(index=i, score=score) for i, score in enumerate(scores)], **_shared_fields(job, logits)
    )


def write_ranking(body: RerankRequest, job: PoolingJob, logits: Vectors) -> RerankReply:
    scores = _scores(job, logits, body.use_activation)[:, 0].tolist()
    results = [
        Ranked(
            index=index,
            relevance_score=scores[index],
            document=body.documents[index].model_dump() if body.return_documents else None,
        )
        for index in np.argsort(-logits[:, 0], kind="stable")[: body.top_n or None].tolist()
    ]
    return RerankReply(results=results, **_shared_fields(job, logits))


def _scores(job: PoolingJob, logits: Vectors, activates: bool) -> Any:
    wide = logits.astype(np.float64)
    if not activates or job.activation == "identity":
        return wide
    if job.activation == "sigmoid":
        return np.exp(-np.logaddexp(0, -wide))
    return np.exp(wide - np.logaddexp.reduce(wide, axis=1, keepdims=True))


def _shared_fields(job: PoolingJob, vectors: Vectors) -> dict[str, Any]:
    if not np.isfinite(vectors).all():
        raise RequestError("The model's output is not finite. Its dtype may be too narrow for it.", status=500)
    count = sum(len(each.token_ids) for each in job.request.inputs)
    usage = PoolingUsage(prompt_tokens=count, total_tokens=count)
    identity = {"id": job.request.request_id, "created": int(time.time()), "model": job.model}
    return identity | {"usage": usage, "truncated": list(job.truncated)}
