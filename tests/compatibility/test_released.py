"""What programs and files that date from a release may count on. Each folder here was written by that release."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
from ray.serve._private.build_app import build_app

from endstop.api.app import create_app
from endstop.config.server import IngressConfig
from endstop.registry.disk import DiskCache
from endstop_cli.batch.journal import open_journal
from endstop_cli.batch.runner import BatchRunner, HttpResponse
from endstop_cli.serve_config import ServeConfig
from graphs.server import build
from tests.batches import rows
from tests.compatibility.surface import surface
from tests.local import serving
from tests.tiny import save_checkpoint, tiny_model

pytestmark = pytest.mark.parametrize("release", [Path(__file__).with_name("5a4df33")], ids=lambda path: path.name)


def test_no_route_field_key_flag_metric_or_name_is_gone(release):
    released = set((release / "surface.txt").read_text().splitlines())
    assert {line.split()[0] for line in released} >= {"route", "request", "reply", "config", "flag", "metric", "python"}
    assert released - set(surface(create_app(SimpleNamespace(), IngressConfig()))) == set()


def test_a_config_with_every_key_means_the_same_and_builds_the_same_deployments(release):
    config = ServeConfig.read(release / "serve_config.yaml")
    args = config.document["applications"][0]["args"]
    expected = json.loads((release / "config.json").read_text())

    def has(actual, wanted):
        if isinstance(wanted, dict):
            return all(has(actual[key], value) for key, value in wanted.items())
        if isinstance(wanted, list):
            return len(actual) == len(wanted) and all(map(has, actual, wanted))
        return actual == wanted

    names = {deployment.name for deployment in build_app(build(args), name="endstop").deployments}
    assert names == set(expected["deployments"])
    assert has(config.localise().model_dump(), expected["parsed"])


async def test_a_half_done_batch_goes_on_where_it_stopped(release, tmp_path):
    output, sent = shutil.copy(release / "batch_output.jsonl", tmp_path / "out"), []
    *whole_rows, torn_row = output.read_bytes().splitlines(keepends=True)

    async def send(request):
        sent.append(json.loads(request.body)["prompt"])
        return HttpResponse(200, {}, b"{}")

    with open_journal(release / "batch_input.jsonl", output) as journal:
        await BatchRunner(journal, send, 1).run()
    assert (len(whole_rows), torn_row.endswith(b"\n"), sent) == (3, False, ["four", "five", "six"])
    assert output.read_bytes().startswith(b"".join(whole_rows))
    assert [row["custom_id"] for row in rows(output)] == [f"id-{number}" for number in range(6)]


async def test_requests_get_the_same_replies_over_its_registry_folder(release, tmp_path):
    folder = shutil.copytree(release / "registry", tmp_path / "registry")
    entries = {path.name: DiskCache(folder, 1 << 30).read(path.name) for path in folder.iterdir()}
    assert {name.partition("-")[0] for name, data in entries.items() if data} == {
        "architecture",
        "vocabulary",
        "grammar",
    }
    checkpoint = save_checkpoint(tmp_path / "tiny", tiny_model("llama", max_position_embeddings=1024))
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    old_defaults = {"json_style": "compact", "show_schema": False}
    async with serving(checkpoint, tmp_path, chat_template=template, **old_defaults) as local:
        for case in map(json.loads, (release / "exchanges.jsonl").read_text().splitlines()):
            response = await local.http.post(case["route"], json=case["body"])
            assert response.status_code == case["status"]
            reply, schemas = response.json(), list(values_of(case["body"], "schema", "parameters"))
            if not schemas:
                assert stable(reply) == stable(case["reply"]), case["body"]
                continue
            # The guide now offers tokens that the release wrongly hid, so a random model writes other values.
            assert field_types(reply) == field_types(case["reply"]), case["body"]
            (document,) = values_of(reply, "content", "text", "arguments", kind=str)
            jsonschema.validate(json.loads(document), schemas[0])
        assert all(each["builds"] and not each["disk_hits"] for each in local.store.counts().values())


def values_of(data, *keys, kind=dict):
    """The values of one kind that these keys have, at any depth."""
    for key, value in data.items() if isinstance(data, dict) else enumerate(data if isinstance(data, list) else ()):
        if key in keys and isinstance(value, kind):
            yield value
        else:
            yield from values_of(value, *keys, kind=kind)


def field_types(data):
    if isinstance(data, dict):
        return {key: type(value) if key == "closed_at" else field_types(value) for key, value in data.items()}
    return list(map(field_types, data)) if isinstance(data, list) else type(data)


def stable(data):
    """A reply without its ids, its times and an error's wording, and with numbers as coarse as CPUs agree on."""
    if isinstance(data, dict):
        unstable = ("id", "call_id", "created", "created_at", "completed_at")
        if "param" in data:
            unstable += ("message",)
        return {key: stable(value) for key, value in data.items() if key not in unstable}
    if isinstance(data, list):
        return list(map(stable, data))
    return round(data, 1) if isinstance(data, float) else data
