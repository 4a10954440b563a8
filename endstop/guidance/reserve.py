"""Keeps tokens back for the values that a document still needs, so that the model writes them itself."""

from typing import NamedTuple, Self

_MIN_TOKENS_PER_NEW_VALUE = 3  # an optional value that gets fewer is not worth starting


class PendingValues(NamedTuple):
    """The values that an ending of a document would fill in with placeholders."""

    wants: tuple[int, ...] = ()  # for each value that has not begun, the extra tokens that a real answer may take
    num_values: int = 0  # in the whole document, begun or not
    is_delicate: bool = False  # cutting the current value would change its meaning, as with 42 and 4


class TokenReserve(NamedTuple):
    """The tokens set aside for each value that has not begun. The value being written may use all the others.

    `shares` is in document order. A value leaves it at the front when it begins, and newly required values join at the
    front, so shares are matched to pending values from the back. In every method, `num_spare` is the budget that is
    left over after the shortest ending.
    """

    shares: tuple[int, ...] = ()
    num_values: int = 0

    def allows(self, pending: PendingValues, num_spare: float) -> bool:
        """Whether a token that leads to `pending` leaves the reserve whole."""
        num_new = max(0, pending.num_values - self.num_values)
        return pending.is_delicate or num_spare >= sum(self._kept(pending)) + _MIN_TOKENS_PER_NEW_VALUE * num_new

    def after(self, pending: PendingValues, num_spare: float) -> Self:
        """Returns the reserve after a token that leads to `pending`. New values share what the others leave."""
        kept = self._kept(pending)
        wants = pending.wants[: len(pending.wants) - len(kept)]
        return type(self)(_divide(wants, num_spare - sum(kept)) + kept, pending.num_values)

    def within(self, num_spare: float) -> Self:
        """Returns the reserve cut down in proportion, if the budget has shrunk below it."""
        return self._replace(shares=_divide(self.shares, num_spare)) if sum(self.shares) > num_spare else self

    def _kept(self, pending: PendingValues) -> tuple[int, ...]:
        """Returns the shares of the values that are still pending."""
        return self.shares[max(0, len(self.shares) - len(pending.wants)) :]


def _divide(wants: tuple[int, ...], num_tokens: float) -> tuple[int, ...]:
    """Divides tokens in proportion to the wants. Rounding favours the later values, since the first may be endless."""
    shares: list[int] = []
    wanted, left = sum(wants), int(max(0, min(num_tokens, sum(wants))))
    for want in wants:
        shares.append(left * want // wanted if want else 0)
        wanted, left = wanted - want, left - shares[-1]
    return tuple(shares)
