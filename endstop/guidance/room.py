"""Keeps tokens back for the values that are still to come, so that the model writes them itself."""

from typing import NamedTuple, Self

from endstop.guidance.prefix import Outlook

_LEAST_FOR_A_NEW_VALUE = 3  # an optional value that gets fewer is not worth starting


class Room(NamedTuple):
    """A promise of tokens to each value that has not begun. The value being written may use all the others.

    Values come due at the front, and new ones appear there, so those that stay are matched up from the back.
    """

    promises: tuple[int, ...] = ()
    num_values: int = 0

    def allows(self, outlook: Outlook, num_spare: float) -> bool:
        num_new = max(0, outlook.num_values - self.num_values)
        return outlook.is_delicate or num_spare >= sum(self._kept(outlook)) + _LEAST_FOR_A_NEW_VALUE * num_new

    def after(self, outlook: Outlook, num_spare: float) -> Self:
        kept = self._kept(outlook)
        wants = outlook.wants[: len(outlook.wants) - len(kept)]
        return type(self)(_shares(wants, num_spare - sum(kept)) + kept, outlook.num_values)

    def _kept(self, outlook: Outlook) -> tuple[int, ...]:
        return self.promises[max(0, len(self.promises) - len(outlook.wants)) :]


def _shares(wants: tuple[int, ...], num_tokens: float) -> tuple[int, ...]:
    """In proportion to the wants, and no larger. Rounding favours the later values: the first may be endless."""
    shares: list[int] = []
    wanted, left = sum(wants), int(max(0, min(num_tokens, sum(wants))))
    for want in wants:
        shares.append(want and left * want // wanted)
        wanted, left = wanted - want, left - shares[-1]
    return tuple(shares)
