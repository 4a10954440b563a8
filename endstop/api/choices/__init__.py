"""What the chat and completions dialects share: most of their fields, and a reply that is a list of choices."""
