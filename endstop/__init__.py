"""Endstop's logic, as plain Python. Nothing in this package imports Ray."""
