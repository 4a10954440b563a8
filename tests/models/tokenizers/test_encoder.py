import pytest

from endstop.models.tokenizers.encoder import PromptEncoder
from endstop.protocol.errors import ConfigError, RequestError

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{{ greeting }}"
    "{% if messages | length > 2 %}{{ raise_exception('too chatty') }}{% endif %}"
)
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def encoder(tiny_folder):
    return PromptEncoder(tiny_folder, TEMPLATE)


@pytest.mark.parametrize("add_special_tokens", [False, True])
def test_a_template_that_writes_bos_gets_exactly_one(encoder, add_special_tokens):
    token_ids = encoder.encode(encoder.render(HELLO, True, False, {}), add_special_tokens)
    assert (token_ids[0], token_ids.count(1)) == (1, 1)


def test_plain_text_gets_the_tokenizers_bos(encoder):
    assert encoder.encode("hello", True) == [1, *encoder.encode("hello", False)]


def test_variables_reach_the_template(encoder):
    messages = [{"role": "system", "content": "be brief"}]
    assert encoder.render(messages, True, False, {"greeting": "hi"}) == "<s>system be brief hi"


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "conversation", "return_tensors"])
def test_variables_cannot_steer_the_renderer(encoder, name):
    with pytest.raises(RequestError, match=f"cannot set {name}"):
        encoder.render(HELLO, True, False, {name: "{{ 1 }}"})


def test_a_templates_own_refusal_is_passed_on(encoder):
    with pytest.raises(RequestError, match="too chatty"):
        encoder.render(HELLO * 3, True, False, {})


def test_the_template_may_be_a_file(tiny_folder, tmp_path):
    (tmp_path / "chat.jinja").write_text("[{{ messages[0].content }}]", encoding="utf-8-sig")
    assert PromptEncoder(tiny_folder, str(tmp_path / "chat.jinja")).render(HELLO, True, False, {}) == "[hello]"


@pytest.mark.parametrize("setting", ["{% if %}", "no/such/file.jinja"])
def test_a_bad_template_is_refused_at_load(tiny_folder, setting):
    with pytest.raises(ConfigError, match="chat_template"):
        PromptEncoder(tiny_folder, setting)
