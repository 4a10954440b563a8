"""Follows GBNF and Lark grammars.

A grammar is read into terms. `rules` drops dead branches, and inlines what is regular. `masks` gives llguidance the
longest terminals that its greedy lexer cannot misread, so that a terminal may end wherever it matches.
"""
