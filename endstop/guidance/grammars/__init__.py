"""Follows GBNF and Lark grammars."""
