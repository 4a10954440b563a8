"""Speculative decoding: where drafts come from, and which of them are worth their rows in a step.

A sequence's `Drafter` guesses from forced text, the prediction and prompt lookup, and the `ModelDrafter` adds the draft
model's guesses. That model draws with the target's random numbers, so the two often agree on sampled text too. Each
token is still sampled as usual: a right guess only supplies the next logits early.

Rows are nearly free while a step's time goes on reading the weights, and not once many clients fill it. So the
`StepPlanner` weighs a step's measured time by its rows against each token's measured chance of being accepted. Drafts
get only the rows and pages that the step leaves over.
"""
