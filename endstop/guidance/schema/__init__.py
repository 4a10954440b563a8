"""Follows a JSON Schema: compiles it once into a `Plan`, and then parses each document byte by byte against that.

`rules` unifies the drafts, `branches` multiplies out the logic, `normaliser` merges each branch into shapes, `planner`
finds each node's cheapest value as a fixpoint, and `masks` writes the shapes for llguidance. Each step may allow more
than the schema does, since only validated endings count.

The masks offer any whitespace in every style, so that a refusal shows what the model wanted, and the guide can narrow
to the same text in the right style. `forced` finds forced text from the whitespace that the model has written. Under
`compact` it takes the longest token for punctuation such as `":"`, since a model that could stop at the colon would
want a space next, and would often settle for an empty value. Whitespace and the text of a free string change neither
the mask nor the ending, so llguidance is not shown them. For `x-quote`, a request's text is one more term in the
string's pattern, so the schema is still compiled once.

Most tokens need no search. `exactness` marks the shapes that say all that the schema does, and from those
`exact_endings` puts an ending together. The search runs near the end of the budget, and inside values that only the
validator can judge: under `not`, `if`, `contains`, `propertyNames`, `unevaluated*` or an overlapping `oneOf`.
`abridging` then shows the validator that value without the long text before it. A finished document is validated whole.
"""
