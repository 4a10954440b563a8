"""Shorthand for putting guides to work."""

import json
from fractions import Fraction

import jsonschema
import numpy as np

from benchmarks.guiding import Reply, random_reply


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def random_replies(compiled, spares=(0, 1, 5, 20, 50), seeds=2):
    for budget, seed in ((compiled.required_tokens + spare, seed) for spare in spares for seed in range(seeds)):
        reply = random_reply(compiled.guide(budget), compiled.info, budget, seed)
        assert reply.is_finished
        assert len(reply.token_ids) <= budget
        yield reply


def _multiple_in_decimal(validator, step, value, schema):
    """jsonschema's own check divides doubles, so that it refuses 19.99 as a multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def assert_valid(text, schema):
    def no_duplicates(pairs):
        assert len(dict(pairs)) == len(pairs), text
        return dict(pairs)

    judge = jsonschema.validators.extend(
        jsonschema.validators.validator_for(schema), {"multipleOf": _multiple_in_decimal}
    )
    document = json.loads(text, object_pairs_hook=no_duplicates)
    json.dumps(document, allow_nan=False)
    judge(schema, format_checker=judge.FORMAT_CHECKER).validate(document)


def scripted_reply(guide, info, budget, wish, second_wish=""):
    """From a model that prefers the longest start of `wish(text so far)`, then `second_wish`, then short tokens."""
    token_ids = guide.take_forced(budget)

    def text():
        return b"".join(info.content[token_id] for token_id in token_ids)

    while not guide.is_finished and len(token_ids) < budget:
        wanted = wish(text().decode(errors="ignore")).encode()
        scores = -info.lengths - 1000.0 * ~info.is_content
        scores[info.speller.openings(second_wish.encode())] = 0
        scores[info.speller.openings(wanted)] = info.lengths[info.speller.openings(wanted)]
        scores[info.end_ids] = -2000 if wanted else 2000
        while not guide.accept(token_id := int(np.where(guide.mask(), scores, -np.inf).argmax())):
            pass
        token_ids += [token_id]
        token_ids += guide.take_forced(budget - len(token_ids))
    return Reply(text().decode(), token_ids, guide.closed_at, guide.is_finished)
