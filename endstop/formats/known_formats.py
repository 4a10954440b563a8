"""The ways of writing calls and thinking that a chat template does not show in full.

A template writes a call in one way, but its model may know others. And some templates write no calls or thinking at
all, though their models do.
"""

from dataclasses import replace

from endstop.formats.patterns import solid
from endstop.protocol.reply_format import NAME, CallFormat, CallStart, ContentTags, ThinkingTags

_CALL = f'{{"name": "{NAME}", "arguments": '
_LLAMA_CALL = f'{{"name": "{NAME}", "parameters":'
_NEXT_MESSAGE = "<|end|><|start|>assistant"
_HARMONY_HEADERS = [  # the recipient may come before the channel or after it
    (marker, f"{NAME}{channel} {kind}<|message|>")
    for marker, channel in ((" to=functions.", "<|channel|>commentary"), ("<|channel|>commentary to=functions.", ""))
    for kind in ("json", "<|constrain|>json", "<|constrain|> json")
]

CALL_FORMATS = {
    each.name: each
    for each in (
        CallFormat(
            "hermes",
            starts=(CallStart("<tool_call>", "\n" + _CALL),),
            again=(CallStart("}\n</tool_call>\n<tool_call>", "\n" + _CALL),),
            closing="}\n</tool_call>",
        ),
        CallFormat(
            "llama3",
            # Plain JSON is a call only once it has named a tool and the arguments' key.
            starts=(
                CallStart(_LLAMA_CALL, " ", may_follow_content=False),
                CallStart("<|python_tag|>", _LLAMA_CALL + " ", may_follow_content=False),
                CallStart('{"type": "function", ' + _LLAMA_CALL[1:], " ", may_follow_content=False),
            ),
            again=(CallStart("};", f" {_LLAMA_CALL} "),),
            closing="}",
        ),
        CallFormat(
            "mistral",
            starts=(CallStart("[TOOL_CALLS]", "[" + _CALL), CallStart("[TOOL_CALLS]", " [" + _CALL)),
            again=(CallStart("},", " " + _CALL),),
            closing="}]",
        ),
        CallFormat(
            "mistral_args",
            starts=(CallStart("[TOOL_CALLS]", NAME + "[ARGS]"),),
            again=(CallStart("[TOOL_CALLS]", NAME + "[ARGS]"),),
            closing="",
        ),
        CallFormat(
            "granite3",
            starts=(CallStart("<|tool_call|>", "[" + _CALL),),
            again=(CallStart("},", " " + _CALL),),
            closing="}]",
        ),
        CallFormat(
            "harmony",
            starts=(
                *(CallStart(marker, rest, may_follow_content=False) for marker, rest in _HARMONY_HEADERS),
                *(CallStart(_NEXT_MESSAGE + marker, rest) for marker, rest in _HARMONY_HEADERS),
            ),
            again=(),
            closing="<|call|>",
        ),
    )
}
FALLBACK = CALL_FORMATS["hermes"]

_HARMONY_PREAMBLE = "<|channel|>commentary<|message|>"  # content that comes before a call
_THINKING_TAGS = (
    ThinkingTags("<think>", "</think>", "\n\n"),
    ThinkingTags("[THINK]", "[/THINK]", ""),
    ThinkingTags("<|channel>thought", "<channel|>", ""),
    ThinkingTags("<|START_THINKING|>", "<|END_THINKING|>", ""),
)


def with_known_variants(derived: CallFormat) -> CallFormat:
    """Returns a template's own format, with its family's name and other spellings if it is a known one."""
    own = solid(derived.starts[0].text)
    for known in CALL_FORMATS.values():
        if derived.arguments is None and any(own == solid(start.text) for start in known.starts):
            starts, again = derived.starts + known.starts, derived.again + known.again
            return replace(derived, name=known.name, starts=_distinct(starts), again=_distinct(again))
    return derived


def with_known_openers(content: ContentTags, calls: CallFormat) -> ContentTags:
    return content._replace(openers=(*content.openers, _HARMONY_PREAMBLE)) if calls.name == "harmony" else content


def format_asked_for(prompt: str) -> CallFormat | None:
    """Returns the format whose marker a prompt's own instructions tell the model to write."""
    return next(
        (CALL_FORMATS[it] for it in ("granite3", "hermes") if CALL_FORMATS[it].starts[0].marker in prompt), None
    )


def mentioned_thinking_tags(template: str, is_certain: bool = False) -> ThinkingTags | None:
    """Returns the tags that a template mentions. If the model `is_certain` to think, the usual ones are the default."""
    mentioned = (tags for tags in _THINKING_TAGS if tags.closer in template or tags.opener in template)
    return next(mentioned, _THINKING_TAGS[0] if is_certain else None)


def _distinct(starts: tuple[CallStart, ...]) -> tuple[CallStart, ...]:
    return tuple(dict.fromkeys(starts))
