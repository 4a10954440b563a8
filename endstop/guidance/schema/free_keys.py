"""The mask inside a key that may be anything. It is the same under every schema, and dear for llguidance to compute."""

from functools import lru_cache

import numpy as np

from endstop.guidance.matcher import MatcherPool
from endstop.guidance.schema.masks import mask_grammar
from endstop.guidance.schema.planner import plan_schema
from endstop.guidance.schema.position import InKey, Position
from endstop.guidance.schema.shapes import ANY_VALUE, Object
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.protocol.bitmask import Bitmask


def is_in_free_key(position: Position) -> bool:
    """Whether the open key could go on in any way, and could end here with any value."""
    key, container = position.scalar, position.container
    if not isinstance(key, InKey) or key.partial or len(container.shapes) > 1:
        return False
    shape = container.shapes[0]
    assert isinstance(shape, Object)
    is_free = shape.additional == shape.names == ANY_VALUE and not shape.patterned
    return is_free and key.text not in shape.properties and shape.takes_others(container.keys)


@lru_cache(maxsize=8)
def free_key_mask(info: TokenizerInfo) -> Bitmask:
    plan, _ = plan_schema(True, "flexible", keeps_order=False)
    matcher = MatcherPool(info.llguidance_for_json, mask_grammar(plan.nodes, plan.root)[0]).take()
    for token_id in info.speller.tokens(b'[{"'):
        matcher.consume(token_id)
    matcher.write_mask(words := np.empty(info.num_words, np.int32), info.content_bits)
    return words
