"""Drives guides with no model behind them, for benchmarks and tests."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from endstop.guidance.compiled import Compiled, Guides
from endstop.guidance.compiler import compile_constraint
from endstop.guidance.guide import Guide
from endstop.guidance.lexicon import Lexicon
from endstop.messages import Constraint
from endstop.text.encoder import content_encoder
from endstop.text.vocabulary import read_vocabulary


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]
    closed_at: list[str]
    is_finished: bool


def load_lexicon(folder: Path) -> Lexicon:
    return Lexicon(read_vocabulary(folder), content_encoder(folder))


def prepare(constraint: Constraint, lexicon: Lexicon) -> tuple[Guides, int | None]:
    """Its guides, and the budget that it requires."""
    compiled = Compiled.load(compile_constraint(constraint, lexicon.content))
    return Guides(constraint, compiled, lexicon), compiled.required_tokens(lexicon.speller)


def random_reply(guide: Guide, lexicon: Lexicon, budget: int, seed: int) -> Reply:
    """Half of the draws are uniform over the mask. The others favour punctuation, or few strings would ever end."""
    random = np.random.default_rng(seed)
    is_plain = np.isin(lexicon.first_bytes, list(b'",:]}[{\\')) | (lexicon.lengths <= 1)
    token_ids = guide.take_forced(budget)
    while not guide.is_finished and len(token_ids) < budget:
        mask = guide.mask()
        options = np.flatnonzero(mask & is_plain if random.random() < 0.5 and (mask & is_plain).any() else mask)
        if guide.accept(token_id := int(random.choice(options))):
            token_ids.append(token_id)
            token_ids += guide.take_forced(budget - len(token_ids))
    data = b"".join(lexicon.content[token_id] for token_id in token_ids)
    text = data.decode(errors="strict" if guide.is_finished else "ignore")
    return Reply(text, token_ids, list(guide.pop_closed_at()), guide.is_finished)


def passes_unchanged(
    guides: Guides, lexicon: Lexicon, text: str, budget: float = math.inf, keeps_room: bool = True
) -> bool:
    """Whether a model that wants this text gets it. It spells as its tokenizer does, or else with a longer token."""
    guide, rest = guides.new(budget, keeps_room), text.encode()
    token_ids = lexicon.encode(rest)
    while token_ids:
        wanted = token_ids.pop(0)
        longer = (each for each in lexicon.speller.openings(rest) if lexicon.lengths[each] >= lexicon.lengths[wanted])
        token_id = next((each for each in longer if guide.mask()[each]), None)
        if token_id is None or not guide.accept(token_id):
            return False
        rest = rest[lexicon.lengths[token_id] :]
        token_ids = token_ids if token_id == wanted else lexicon.encode(rest)
    return guide.is_complete
