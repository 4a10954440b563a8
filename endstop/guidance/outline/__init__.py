"""Guides a reply through its outline: thinking, then content or tool calls, all within one budget."""
