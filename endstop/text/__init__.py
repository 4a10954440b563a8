"""Between text and token ids: templates, tokenising, detokenising and stop strings."""
