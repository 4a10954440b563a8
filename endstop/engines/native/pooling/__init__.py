"""The native engine for models that give one vector for each input."""
