"""A pattern as a state machine over tokens, with each state's distance from a match."""

from collections import deque
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from outlines_core import Index, Vocabulary

from endstop.guidance.patterns import search
from endstop.guidance.patterns.rendering import render
from endstop.guidance.patterns.terms import Term

# Limits on the patterns that get a table. Outlines tries the whole vocabulary at each state. A "word state" takes any
# letter, so most tokens lead somewhere from it, and its row of the table is large.
_MAX_STATES = 1000
_MAX_WORD_STATES = 32
_STATES_IN_A_WIDE_CLASS = 8  # what a state counts as if it takes non-ASCII, for the states inside a character
_LETTERS = frozenset("etaoinshr")


@dataclass(frozen=True)
class TokenTable:
    """A pattern's transitions by token, in compressed sparse rows. State 0 is the start.

    A state's transitions are at `starts[state]` up to `starts[state + 1]` in `token_ids` and `targets`, sorted by
    token.
    """

    starts: NDArray[np.int32]
    token_ids: NDArray[np.int32]
    targets: NDArray[np.int32]
    distances: NDArray[np.int32]  # the fewest tokens from each state to a match

    def moves(self, state: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Returns the tokens that a state allows, and the state that each leads to."""
        span = slice(self.starts[state], self.starts[state + 1])
        return self.token_ids[span], self.targets[span]

    def target(self, state: int, token_id: int) -> int | None:
        """Returns the state that a token leads to, or None if the state does not allow it."""
        token_ids, targets = self.moves(state)
        index = token_ids.searchsorted(np.int32(token_id))
        return int(targets[index]) if index < len(token_ids) and token_ids[index] == token_id else None

    def dump(self) -> dict[str, bytes]:
        return {name: array.astype("<i4").tobytes() for name, array in vars(self).items()}

    @classmethod
    def load(cls, data: dict[str, Any]) -> Self:
        return cls(**{name: np.frombuffer(value, "<i4") for name, value in data.items()})


def build_table(term: Term, content: list[bytes]) -> TokenTable | None:
    """Returns the token table of a term, or None if it would be too large or the vocabulary cannot follow the term.

    `content` has each token's bytes, empty for those that are not text.
    """
    if not _is_small(term):
        return None
    ids: dict[bytes, list[int]] = {}
    for token_id, data in enumerate(content):
        if data:
            ids.setdefault(data, []).append(token_id)
    end_id, lead_id = len(content), len(content) + 1
    ids.setdefault(b"^", []).append(lead_id)
    try:
        # Without the anchor, outlines drops an alternative that extends an earlier one, as in a|ab. With it, outlines
        # refuses a pattern that matches the empty text. So every text starts with a `^`, by a token of our own.
        index = Index(rf"\^(?:{render(term)})$", Vocabulary(end_id, ids))
    except ValueError:  # some state has no token to leave it by
        return None
    transitions = index.get_transitions()
    start = transitions.pop(index.get_initial_state())[lead_id]
    for moves in transitions.values():
        moves.pop(end_id, None)
        moves.pop(lead_id, None)
    return _tabulate(transitions, start, _distances(transitions, index.get_final_states()))


def _is_small(term: Term) -> bool:
    seen, unvisited = {term}, [term]
    num_states = num_word_states = 0
    while unvisited and num_states <= _MAX_STATES and num_word_states <= _MAX_WORD_STATES:
        moves = dict(search.moves(unvisited.pop()))
        characters = "".join(moves.values())
        num_states += 1 if characters.isascii() else _STATES_IN_A_WIDE_CLASS
        if any(_LETTERS.issubset(group) for group in moves.values()):
            num_word_states += 1
        unvisited += (state for state in moves if state not in seen)
        seen.update(moves)
    return not unvisited


def _distances(transitions: dict[int, dict[int, int]], finals: set[int]) -> dict[int, int]:
    """Returns the fewest tokens from each state to a match. States that cannot reach one are left out."""
    sources: dict[int, list[int]] = {}
    for state, moves in transitions.items():
        for target in set(moves.values()):
            sources.setdefault(target, []).append(state)
    distances, queue = dict.fromkeys(finals, 0), deque(finals)
    while queue:
        state = queue.popleft()
        for source in sources.get(state, ()):
            if source not in distances:
                distances[source] = distances[state] + 1
                queue.append(source)
    return distances


def _tabulate(transitions: dict[int, dict[int, int]], start: int, distances: dict[int, int]) -> TokenTable | None:
    if start not in distances:
        return None
    states = [start, *sorted(distances.keys() - {start})]
    numbers = {state: number for number, state in enumerate(states)}
    rows = []
    for state in states:
        moves = [(token, numbers[target]) for token, target in transitions.get(state, {}).items() if target in numbers]
        row = np.array(moves, np.int32).reshape(-1, 2)
        rows.append(row[row[:, 0].argsort()])
    token_ids, targets = np.concatenate(rows).T
    starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    return TokenTable(starts, token_ids, targets, np.array([distances[state] for state in states], np.int32))
