"""Drives guides with no model behind them, for benchmarks and tests."""

import math
from dataclasses import dataclass

import numpy as np

from endstop.guidance import CompiledConstraint, Guide, TokenizerInfo


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]
    closed_at: list[str]
    is_finished: bool


def random_reply(guide: Guide, info: TokenizerInfo, budget: int, seed: int) -> Reply:
    """Half of the draws are uniform over the mask. The others favour punctuation, or few strings would ever end."""
    random = np.random.default_rng(seed)
    is_plain = np.isin(info.first_bytes, list(b'",:]}[{\\')) | (info.lengths <= 1)
    token_ids = guide.take_forced(budget)
    while not guide.is_finished and len(token_ids) < budget:
        mask = guide.mask()
        options = np.flatnonzero(mask & is_plain if random.random() < 0.5 and (mask & is_plain).any() else mask)
        if guide.accept(token_id := int(random.choice(options))):
            token_ids.append(token_id)
            token_ids += guide.take_forced(budget - len(token_ids))
    data = b"".join(info.content[token_id] for token_id in token_ids)
    text = data.decode(errors="strict" if guide.is_finished else "ignore")
    return Reply(text, token_ids, guide.closed_at, guide.is_finished)


def passes_unchanged(
    compiled: CompiledConstraint, text: str, budget: float = math.inf, keeps_reserve: bool = True
) -> bool:
    """Whether a model that wants this text gets it. It spells as its tokenizer does, or else with a longer token."""
    info = compiled.info
    guide, rest = compiled.new_guide(budget, keeps_reserve), text.encode()
    token_ids = info.encode(rest)
    while token_ids:
        wanted = token_ids.pop(0)
        longer = (each for each in info.speller.openings(rest) if info.lengths[each] >= info.lengths[wanted])
        token_id = next((each for each in longer if guide.mask()[each]), None)
        if token_id is None or not guide.accept(token_id):
            return False
        rest = rest[info.lengths[token_id] :]
        token_ids = token_ids if token_id == wanted else info.encode(rest)
    return guide.is_complete
