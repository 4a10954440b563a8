"""How a model writes thinking and tool calls. One `ReplyFormat` drives the prompt, the guide and the reply's parts.

A `ReplyGuide` takes a reply through a `PhaseGraph`, in which a phase is free text until a marker, a choice among
literals, or a guided document. Each phase knows the least that the rest needs, and takes only tokens that leave it. A
token that spans two phases is split between them.

This is the only state machine for a reply. It sends `Segment`s with the tokens, which say whether each byte is
thinking, content or part of a call, and postprocess only sorts them. After a resume, the new guide replays the tokens.
"""
