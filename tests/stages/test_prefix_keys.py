from endstop.protocol.messages import Image, PlacedImage
from endstop.stages.prefix_keys import RecentPrefixes, prefix_keys

PROMPT = list(range(100))


def test_prompts_share_the_keys_of_what_they_have_in_common():
    def num_shared(prompt=PROMPT, images=(), salt=None):
        return len(set(prefix_keys(PROMPT, (), None)) & set(prefix_keys(prompt, images, salt)))

    assert num_shared() == num_shared(PROMPT * 9) == 4
    assert num_shared([*PROMPT[:63], *PROMPT]) == 2
    assert num_shared(images=[PlacedImage(Image(1, 1, b"", b"digest"), 40, 50, 0)]) == 1
    assert num_shared(salt="tenant") == num_shared(salt="None") == 0


def test_a_pool_forgets_the_far_end_of_its_oldest_prefix_first():
    recent, (old, new) = RecentPrefixes(150), (prefix_keys(PROMPT, (), salt) for salt in "ab")
    recent.add(old)
    recent.add(new)
    assert set(recent.keys()) == {*new, *old[:2]}
