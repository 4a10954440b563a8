"""The `endstop` command."""
