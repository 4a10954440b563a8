import json
import os
import re
import subprocess
import sys

import httpx
import pytest
from playwright.sync_api import expect

from tests.pictures import as_file, disc
from tests.playground.conftest import KEY, LIMITED_KEY

HOSTILE = """<script>alert(1)</script><img src=x onerror=alert(2)> '$(exit 3)` \\ "true" <b>bold</b>"""


def button(page, name):
    return page.get_by_role("button", name=name)


def with_fields(page, **fields):
    """Adds fields to the page's chat requests, which makes a small model say what a test needs."""
    page.unroute("**/chat/completions")
    page.route("**/chat/completions", lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def say(page, text):
    page.locator("#chat-message").fill(text)
    page.keyboard.press("Enter")
    return page.locator("#chat-log .assistant").last


def test_the_page_is_public_and_strict_and_all_else_needs_the_key(server):
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        page = http.get("/")
        assert (page.status_code, http.get("/playground/main.js").status_code) == (200, 200)
        assert page.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
        assert http.get("/playground/%2e%2e/routes.py").status_code == 404
        assert {http.get(path).status_code for path in ("/v1/models", "/stats", "/playground", "/docs")} == {401}


def test_a_wrong_key_is_asked_for_again(open_page):
    page = open_page(key=None)
    for key, problem in (("wrong", "does not know that key"), ("ключ", "is no API key")):
        page.get_by_label("This server needs an API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(problem)


def test_a_closed_document_is_marked_beside_the_cut_one(open_page):
    page = open_page()
    page.locator("#guided-prompt").fill("Write the history of Rome, in several long sentences.")
    page.locator("#guided-budget").fill("18")
    expect(page.locator("#guided-close .verdict")).to_contain_text("/history was cut short")
    expect(page.locator("#guided-truncate .verdict")).to_contain_text("Cut off after 18 tokens")
    closed, cut = (page.locator(f"#guided-{name} pre").text_content() for name in ("close", "truncate"))
    assert json.loads(page.locator("#guided-close mark").first.text_content()) == json.loads(closed)["history"]
    with pytest.raises(json.JSONDecodeError):
        json.loads(cut)


def test_too_small_a_budget_offers_one_that_is_enough_by_keyboard_alone(open_page):
    page = open_page()
    page.get_by_role("slider", name="Budget").focus()
    page.keyboard.press("Home")
    expect(offer := button(page, re.compile(r"Use \d+ tokens"))).to_be_visible()
    needed = offer.text_content().split()[1]
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#guided-close .verdict")).to_contain_text("Valid")
    expect(page.locator("#guided-budget")).to_have_value(needed)


@pytest.mark.parametrize(
    ("schema", "selected"),
    [
        ('{"properties": {"a/b": {"type": "string", "maxLength": -1}}}', '"maxLength": -1'),
        ('{"items": [{"type": "strng"}]}', '"type": "strng"'),
    ],
    ids=["range", "spelling"],
)
def test_a_refusal_selects_its_keyword(open_page, schema, selected):
    page = open_page()
    (field := page.locator("#guided-constraint")).fill(schema)
    button(page, "Run").click()
    expect(page.locator("#guided-problem")).to_contain_text("malformed")
    assert selected in field.evaluate("(it) => it.value.slice(it.selectionStart, it.selectionEnd)") != schema


def test_every_example_is_valid_and_a_quote_is_marked_in_its_source(open_page):
    page = open_page()
    for name in ("A grammar", "A pattern", "A list of records", "An answer with its evidence"):
        page.get_by_label("Example").select_option(name)
        expect(page.locator("#guided-close .verdict")).to_contain_text("Valid")
    evidence = json.loads(page.locator("#guided-close pre").text_content())["evidence"]
    expect(page.locator("#guided-source mark")).to_have_text(evidence)


def test_a_chat_streams_and_shows_its_speed_and_cached_tokens(open_page):
    page = open_page("chat")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("24")
    expect(reply := say(page, "What is the capital of France?")).to_contain_text("Paris")
    expect(reply).to_contain_text(re.compile(r"First token in \d+ ms · \d+ tokens · [\d.]+ tokens/s"))
    expect(say(page, "And of Italy?")).to_contain_text(re.compile(r"[1-9]\d+ of \d+ prompt tokens cached"))


def test_stop_ends_the_generation_and_keeps_the_text(open_page, server):
    page = open_page("chat")
    with_fields(page, ignore_eos=True, max_tokens=3000)
    expect((reply := say(page, "Tell a story.")).locator(".content")).not_to_be_empty()
    button(page, "Stop").click()
    expect(reply).to_contain_text("stopped before its end")
    page.wait_for_timeout(1000)
    assert server.replica("small")["running"] == 0


def test_thinking_a_call_and_its_result(open_page):
    page = open_page("chat", color_scheme="dark")
    page.get_by_label("Model or adapter").select_option("thinker")
    page.get_by_label("Offer tools").check()
    with_fields(page, tool_choice="required", parallel_tool_calls=False, max_tokens=80, temperature=0)
    reply = say(page, "What is the weather in Oslo?")
    expect(reply.locator(".calls")).to_contain_text(re.compile(r'get_weather\(\{\s*"city"'))
    expect(reply.locator("details p")).not_to_be_empty()
    expect(page.get_by_label("Result of get_weather")).to_be_focused()
    with_fields(page, tool_choice="none", max_tokens=12)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.type("Snow\n")
    _, call, result = sent.value.post_data_json["messages"]
    assert result == {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "Snow"}
    expect(page.locator("#chat-log .assistant").nth(1)).to_contain_text("cached")


def test_an_image_is_sent_and_a_refused_message_is_not_lost(open_page):
    page = open_page("chat")
    page.get_by_label("Max tokens").fill("4")
    page.get_by_label("Images").set_input_files(
        {"name": "a.png", "mimeType": "image/png", "buffer": as_file(disc("red"))}
    )
    say(page, "one two")
    expect(page.locator("#chat-problem")).to_contain_text("does not take images")
    expect(page.locator("#chat-message")).to_have_value("one two")
    page.get_by_label("Model or adapter").select_option("vision")
    button(page, "Send").click()
    expect(page.locator("#chat-log .assistant")).to_contain_text("cached")
    assert page.locator("#chat-log img").evaluate("(it) => it.naturalWidth") == 96


def test_hostile_text_stays_text_and_markdown_is_rendered(open_page):
    page = open_page("chat")
    with_fields(page, guided_choice=[f"**strong** [a](javascript:alert(3)) ![b](http://127.0.0.1:1/b)\n\n{HOSTILE}"])
    expect(reply := say(page, HOSTILE)).to_contain_text("cached")
    expect(reply).to_contain_text("<script>alert(1)</script><img src=x onerror=alert(2)>")
    expect(page.locator("#chat-log .user p")).to_have_text(HOSTILE)
    assert (reply.locator("strong").count(), page.locator("#chat-log").locator("img, script, b, [href]").count()) == (
        1,
        0,
    )

    page.get_by_role("link", name="Guided output").click()
    page.unroute("**/chat/completions")
    page.locator("#guided-constraint").fill(json.dumps({"const": HOSTILE}))
    page.locator("#guided-budget").fill("100")
    expect(page.locator("#guided-close .verdict")).to_contain_text("Valid")
    assert json.loads(page.locator("#guided-close pre").text_content()) == HOSTILE


@pytest.mark.parametrize("model", ["embedder", "ranker"])
def test_retrieval_puts_the_bread_first(open_page, model):
    page = open_page("retrieval")
    page.get_by_label("Embedding or reranking model").select_option(model)
    button(page, "Rank").click()
    expect(items := page.locator("#retrieval-ranking li")).to_have_count(5)
    assert "loaf" in items.first.text_content()


@pytest.mark.parametrize(
    ("language", "program"), [("curl", "bash"), ("python", sys.executable)], ids=["curl", "python"]
)
def test_a_copied_request_runs_as_it_is(open_page, language, program):
    page = open_page()
    page.locator("#guided-constraint").fill(json.dumps({"const": [HOSTILE, "END\nEND", True, None]}))
    page.locator("#guided-budget").fill("100")
    button(page, "Copy the request").click()
    page.locator("#copy-language").select_option(language)
    code = page.locator("#copy-code").input_value()
    environment = {"PATH": os.environ["PATH"], "ENDSTOP_API_KEY": KEY}
    reply = json.loads(subprocess.run([program], input=code, env=environment, capture_output=True, text=True).stdout)
    assert (json.loads(reply["choices"][0]["message"]["content"]), KEY in code) == (
        [HOSTILE, "END\nEND", True, None],
        False,
    )


def test_the_cluster_shows_each_replica_and_plots(open_page):
    page = open_page("cluster")
    expect(page.locator("#cluster-graph h2")).to_contain_text(["model-small", "model-ranker"])
    expect(page.locator("#cluster-plots canvas")).to_have_count(4)
    expect(page.locator("#cluster-plots article").nth(1)).to_contain_text(re.compile(r"small\s*0"))
    page.wait_for_timeout(2500)


@pytest.mark.parametrize("view", ["guided", "chat", "retrieval", "cluster"])
def test_a_phone_needs_no_sideways_scrolling(open_page, view):
    page = open_page(view, viewport={"width": 360, "height": 740}, color_scheme="dark")
    if view == "cluster":
        expect(page.locator("#cluster-plots canvas")).to_have_count(4)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_it_says_when_the_server_is_busy_or_starting_or_the_key_has_no_right(open_page):
    page = open_page("chat", key=LIMITED_KEY)
    page.get_by_label("Max tokens").fill("1")
    expect(say(page, "Hi")).to_contain_text("cached")
    say(page, "Hi")
    expect(page.locator("#chat-problem")).to_contain_text("The server is busy. The tenant limited has used up")
    page.get_by_role("link", name="Cluster").click()
    expect(page.locator("#cluster-problem")).to_contain_text("admin: true")
    page.route("**/health", lambda route: route.fulfill(status=503, json={"unavailable": ["model-small"]}))
    expect(page.locator("#server-state")).to_have_text("The server is starting: it waits for model-small.")


def test_last_of_all_the_server_dies_in_mid_reply(open_page, server):
    page = open_page("chat")
    with_fields(page, ignore_eos=True, max_tokens=3000)
    expect((reply := say(page, "Tell a story.")).locator(".content")).not_to_be_empty()
    for process in (*server.process.children(recursive=True), server.process):
        process.kill()
    expect(page.locator("#chat-problem")).to_have_text("The connection was lost before the reply ended.")
    expect(page.locator("#server-state")).to_contain_text("cannot be reached")
    expect(reply.locator(".content")).not_to_be_empty()
