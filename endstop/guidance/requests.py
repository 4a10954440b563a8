"""From a request's compiled constraints to the budget that it needs, and to its guide."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from endstop.guidance.compiled import Compiled, Guides
from endstop.guidance.guide import Guide
from endstop.guidance.lexicon import Lexicon
from endstop.guidance.outline.guide import OutlineGuide
from endstop.guidance.outline.literals import Literals
from endstop.guidance.outline.script import Script
from endstop.guidance.spelling import Speller
from endstop.messages import Constraint, GenerationRequest
from endstop.text.vocabulary import Vocabulary


@dataclass
class _Documents:
    speller: Speller
    compiled: Mapping[Constraint, Compiled]
    guides: Mapping[Constraint, Guides] = field(default_factory=dict)

    def required_tokens(self, constraint: Constraint) -> float:
        if (count := self.compiled[constraint].required_tokens(self.speller)) is not None:
            return count
        return 1 if constraint.kind == "grammar" else math.inf  # no ending may be known for a grammar

    def new(self, constraint: Constraint, budget: float) -> Guide:
        return self.guides[constraint].new(budget)


def required_tokens(
    request: GenerationRequest, compiled: Mapping[Constraint, Compiled], vocabulary: Vocabulary, speller: Speller
) -> float:
    """A budget that is enough. It is infinite if the vocabulary cannot write a valid reply."""
    documents = _Documents(speller, compiled)
    if request.outline is None:
        return documents.required_tokens(request.constraint) if request.constraint else 0
    literals = Literals(vocabulary, speller, request.outline.special_tokens)
    return Script(request.outline, request.constraint, literals, documents).start.needs


def request_guide(request: GenerationRequest, guides: Mapping[Constraint, Guides], lexicon: Lexicon) -> Guide:
    """Caught up with the request's tokens so far."""
    if request.outline is None:
        (only,) = guides.values()
        return only.for_request(request)
    documents = _Documents(lexicon.speller, {key: each.compiled for key, each in guides.items()}, guides)
    script = Script(request.outline, request.constraint, lexicon.literals(request.outline.special_tokens), documents)
    guide = OutlineGuide(
        lexicon, request.sampling.max_tokens if request.closes_within_budget else math.inf, script.start
    )
    guide.replay(request.output_ids)
    return guide
