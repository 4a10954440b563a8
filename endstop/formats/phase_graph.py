"""Links the phases of a reply format, and works out the least budget that gets through them."""

from collections.abc import Mapping
from dataclasses import replace

from endstop.formats.call_graph import CallGraph
from endstop.formats.first_token import CallOrDocument, ThinkingOrAnswer
from endstop.formats.literals import shared_speller
from endstop.formats.markers import MarkerScanner, without_space
from endstop.formats.phases import Document, FreeText, Literal, Phase, Transition, choose, least_needs
from endstop.guidance.compiled import CompiledConstraint
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.protocol.constraints import Constraint
from endstop.protocol.reply_format import ContentTags, ReplyFormat, ThinkingTags

_USUAL_GAP = b"\n\n"  # models write it after their thinking, even where their templates do not


class PhaseGraph:
    """The phases of one request's reply: thinking, then content or calls.

    `start.needs` is a budget that is enough, and `start.begin(budget)` makes the first phase.
    """

    def __init__(
        self,
        reply_format: ReplyFormat,
        constraint: Constraint | None,
        compiled: Mapping[Constraint, CompiledConstraint],
        info: TokenizerInfo,
    ) -> None:
        """`constraint` is the content's. `compiled` has that one, and that of each tool that can be called."""
        calls, thinking, content = reply_format.calls, reply_format.thinking, reply_format.content
        followers = [calls.format.closing, *(each.marker for each in calls.format.again)] if calls else []
        self._speller = shared_speller(
            info,
            reply_format.special_tokens,
            reply_format.skips_special_tokens,
            b"".join(each.encode()[:1] for each in followers),
        )
        self._calls = calls and CallGraph(calls, compiled, self._speller, reply_format.special_tokens)
        if calls and self._calls and calls.is_required:
            answers = self._calls.required()
        elif constraint:
            answers = self._constrained_answers(compiled[constraint], content)
        else:
            first = self._free_reply(thinking, content)
            self.start = Transition(b"", 0, lambda left: first)
            return
        self.start = self._thinking_before(answers, thinking) if thinking else self._choice(answers)

    def _free_reply(self, thinking: ThinkingTags | None, tags: ContentTags) -> FreeText:
        """Returns the first phase of a reply that need hold nothing in particular. Its thinking is never ended."""
        anywhere, at_start = self._calls.markers() if self._calls else ({}, {})
        end = {tags.closer.encode(): Phase()} if tags.closer else {}
        content = FreeText("content", self._speller, MarkerScanner((*anywhere, *end)), anywhere | at_start, end)
        opened = _with_openers(content, {without_space(each.encode()): content for each in tags.openers})
        answer = replace(opened, scanner=opened.scanner._replace(at_start=(*opened.scanner.at_start, *at_start)))
        if thinking is None:
            return answer
        after_thought = replace(answer, gap=max(thinking.gap.encode(), _USUAL_GAP, key=len))
        thought = replace(self._thought(thinking), free_text_after={thinking.closer.encode(): after_thought})
        if thinking.has_begun:
            return thought
        return _with_openers(answer, {without_space(thinking.opener.encode()): thought})

    def _constrained_answers(self, compiled: CompiledConstraint, tags: ContentTags) -> list[Transition]:
        """Returns the ways to a document, or to calls in its place."""
        # A grammar may have no known sentence. It is then given any budget, and may be cut off.
        needs = 1 if compiled.required_tokens is None else compiled.required_tokens
        calls = self._calls.beside_document() if self._calls else []

        def document(left: float) -> Document:
            return Document(compiled.new_guide(left), self._speller)

        def document_or_call(left: float) -> Phase:
            call = choose(self._speller, calls, left)
            return CallOrDocument(document(left), call) if call else document(left)

        if not tags.openers:
            return [Transition(b"", needs, document_or_call)]
        return [Transition(tags.openers[0].encode(), needs, document), *calls]

    def _thought(self, thinking: ThinkingTags) -> FreeText:
        return FreeText("reasoning", self._speller, MarkerScanner((thinking.closer.encode(),)), drops_space=True)

    def _thinking_before(self, answers: list[Transition], thinking: ThinkingTags) -> Transition:
        """Puts thinking before a constrained answer. It is ended in time to leave the answer its tokens."""
        opener, closer, gap = thinking.opener.encode(), thinking.closer.encode(), thinking.gap.encode()
        answer = self._choice(answers)
        after_thought = [answer._replace(text=gap)]
        if gap.isspace() and all(each.text for each in answers):  # before fixed text, the model's own gap does no harm
            gaps = dict.fromkeys((gap, b"", b"\n", _USUAL_GAP))
            after_thought = [each._replace(text=space + each.text) for space in gaps for each in answers]
        needs = least_needs(self._speller, after_thought, closer)

        def think(left: float) -> Phase:
            transitions = {closer: after_thought}
            thought = replace(self._thought(thinking), transitions=transitions, may_end=False).with_budget(left, 0)
            return thought if left > (thought.closing_at or 0) else thought.closed(left) or Phase()

        def think_or_answer(left: float) -> Phase:
            first, is_one_token = answer.begin(left), self._speller.cost(opener) == 1
            if isinstance(first, Literal) and (thinking.space or not is_one_token):
                openings = [Transition(text, needs, think) for text in (thinking.space.encode() + opener, opener)]
                return choose(self._speller, [*first.transitions, *openings], left) or first
            if not is_one_token and self._speller.split(opener)[0]:
                return first  # only a token of its own can tell thinking from the start of a document
            # Where thinking does not fit, the opener is still kept out of the document.
            opening = choose(self._speller, [Transition(opener, needs, think)], left) or Phase()
            return ThinkingOrAnswer(first, opening, self._speller.openings(opener)[-1])

        return Transition(b"", needs, think) if thinking.has_begun else Transition(b"", answer.needs, think_or_answer)

    def _choice(self, transitions: list[Transition]) -> Transition:
        needs = least_needs(self._speller, transitions)
        return Transition(b"", needs, lambda left: choose(self._speller, transitions, left) or Phase())


def _with_openers(phase: FreeText, following: Mapping[bytes, Phase]) -> FreeText:
    """Returns the phase with more markers that may begin it, each of which leads to other free text."""
    scanner = phase.scanner._replace(at_start=(*following, *phase.scanner.at_start))
    return replace(phase, scanner=scanner, free_text_after={**phase.free_text_after, **following})
