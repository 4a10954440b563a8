"""How a model writes thinking and tool calls. One `ReplyFormat` drives the prompt, the guide and the reply's parts."""
