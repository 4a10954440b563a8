from hypothesis import given
from hypothesis import strategies as st

from endstop.stages.stops import StopMatcher


def feed(pieces, stops, include_stop=False):
    matcher, released = StopMatcher(stops, include_stop), []
    for piece in pieces:
        released.append(matcher.add(piece))
        if matcher.has_stopped:
            break
    return [*released, matcher.flush()]


def test_a_stop_string_is_found_across_tokens():
    assert feed(["one", " two", " three", " four"], ["wo thr"]) == ["one", " t", "", ""]


def test_held_text_is_released_once_it_cannot_be_a_stop_string():
    assert feed(["one", " two", " three", " four"], ["wo thx"]) == ["one", " t", "wo three", " four", ""]


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3), st.booleans())
def test_the_result_does_not_depend_on_where_the_text_is_cut(pieces, stops, include_stop):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if include_stop else end - max(map(len, found))]
            break
    assert "".join(feed(pieces, stops, include_stop)) == expected
