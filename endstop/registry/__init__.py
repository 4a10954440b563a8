"""The get-or-build cache for everything that depends only on a model or a grammar.

It builds a `Recipe` in a worker process, however many callers race, and keeps the bytes in memory and on disk. A key is
a SHA-256 of Endstop's source, the versions of Python and its libraries, and the recipe's inputs. So there is no version
to raise: after any upgrade, each entry is built again when it is first needed.
"""
