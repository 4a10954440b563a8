"""The Responses API, without stored state. A request becomes a chat request, and only the writing differs."""
