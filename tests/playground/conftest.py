"""Real Chromium, and one `endstop serve --in-process` that needs a key. SCREENSHOTS=FOLDER keeps pictures."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.server import SMALL_MODEL, config_file, endstop_serve
from tests.real import POOLING_MODELS
from tests.tiny_vision import save_llava_checkpoint

KEY, LIMITED_KEY = "sk-of-the-page", "sk-limited"
# Chromium would ask Google's hosts for updates and the like.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
THINKS = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)

expect.set_options(timeout=90_000)


@pytest.fixture(scope="package")
def server(small_folder, real_folders, tmp_path_factory, shared_cache):
    folder = tmp_path_factory.mktemp("playground")
    save_llava_checkpoint(folder / "llava")
    small = {"id": SMALL_MODEL, "kv_cache_tokens": 4096}
    models = [small | {"name": "small"}, small | {"name": "thinker", "reasoning": True, "chat_template": THINKS}]
    models += [{"id": str(folder / "llava"), "name": "vision"}]
    models += [{"id": POOLING_MODELS[name], "name": name} for name in ("embedder", "ranker")]
    tenants = [{"name": "limited", "api_key_env": "LIMITED_KEY", "tokens_per_minute": 1}]
    config = config_file(folder, models=[model | {"threads": 1} for model in models], tenants=tenants)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENDSTOP_API_KEY", KEY)
        patch.setenv("LIMITED_KEY", LIMITED_KEY)
        with endstop_serve(folder, "--in-process", "--config", config, "--cache-dir", str(shared_cache)) as running:
            yield running


@pytest.fixture(scope="package")
def browser():
    if not (program := os.environ.get("CHROMIUM") or shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH, or its path in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, ONLY_LOOPBACK])


@pytest.fixture
def open_page(browser, server, request):
    """Opens a view and gives it a key. The test fails on a script's error, a breach of the policy or another host."""
    faults, pages = [], []

    def open_page(view="guided", key=KEY, **options):
        pages.append(page := browser.new_page(**{"viewport": {"width": 1280, "height": 760}} | options))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        page.on(
            "console", lambda line: "Failed to load" in line.text or line.type != "error" or faults.append(line.text)
        )
        page.on("request", lambda sent: sent.url.startswith((server.url, "data:")) or faults.append(sent.url))
        page.goto(f"{server.url}/#{view}")
        if key:
            expect(page.get_by_label("This server needs an API key")).to_be_focused()
            page.keyboard.type(f"{key}\n")
            expect(page.locator("#guided-model")).to_have_value("small")
        return page

    yield open_page
    for index, page in enumerate(pages):
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{request.node.name[5:60]}-{index}.png", full_page=True)
        page.close()
    assert faults == []
