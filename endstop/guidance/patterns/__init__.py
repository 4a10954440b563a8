"""Regular expressions: as terms that can be searched, and as token-level state machines."""
