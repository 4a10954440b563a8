"""The journal and the runner, against a stand-in server that echoes."""

import asyncio
import json
import subprocess

import pytest

from endstop.protocol.errors import ConfigError
from endstop_cli.batch import lines, runner
from endstop_cli.batch.journal import open_journal
from endstop_cli.batch.runner import BatchRunner, HttpResponse
from tests.batches import BATCH, line, rows

LINES = [line("a", prompt="naïve \u2028 🦜"), line("b", prompt="2"), line(3, prompt="3")]


async def echo(call):
    return HttpResponse(200, {}, call.body)


@pytest.fixture
def run(tmp_path):
    async def run(data, send=echo, concurrency=8):
        (tmp_path / "in").write_bytes(data if isinstance(data, bytes) else "\n".join(data).encode())
        with open_journal(tmp_path / "in", tmp_path / "out") as journal:
            await BatchRunner(journal, send, concurrency).run()
        return rows(tmp_path / "out")

    return run


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(("gap", "end"), [("\r\n", "\r\n"), ("\n \n\n", ""), ("\r", "\n\n")])
async def test_how_a_file_is_written_changes_nothing(run, tmp_path, encoding, gap, end):
    expected = await run(LINES)
    assert [row["response"]["body"] for row in expected] == [json.loads(each)["body"] for each in LINES]
    (tmp_path / "out").unlink()
    assert await run((gap.join(LINES) + end).encode(encoding)) == expected
    assert await run(LINES[::-1], send=None) == expected  # and a second run has nothing to send


async def test_a_bad_line_is_an_error_row_and_the_rest_run(run, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 200)
    bad = {
        b"{": "invalid_json_line",
        b"[]": "invalid_json_line",
        b'{"custom_id": "\xff"}': "invalid_json_line",
        b"{}": "invalid_custom_id",
        LINES[0].encode(): "duplicate_custom_id",
        line("far", "http://elsewhere.test/v1/completions").encode(): "invalid_url",
        b'{"custom_id": "bare", "url": "/tokenize"}': "invalid_request",
        line("long", prompt="a" * 999).encode(): "line_too_long",
    }
    data = b"\n".join([LINES[0].encode(), b"", *bad, LINES[1].encode()])
    found = await run(data)
    assert {row["error"]["line"]: row["error"]["code"] for row in found if row["error"]} == dict(
        enumerate(bad.values(), 3)
    )
    assert sorted(filter(None, (row["custom_id"] for row in found))) == ["a", "b", "bare", "far"]
    assert await run(data, send=None) == found


async def test_a_run_goes_on_from_a_cut_at_any_byte(run, tmp_path):
    expected, whole = await run(LINES), (tmp_path / "out").read_bytes()
    for cut in range(len(whole)):
        (tmp_path / "out").write_bytes(whole[:cut])
        assert await run(LINES) == expected


async def test_a_row_may_be_deleted_with_any_tool_to_try_its_line_again(run, tmp_path):
    *kept, _ = expected = await run(LINES)
    (tmp_path / "out").write_text("\r\n\r\n".join(json.dumps(row, sort_keys=True) for row in kept))
    assert await run(LINES) == expected


async def test_a_row_of_format_1_is_still_known(run, tmp_path):
    row = '{"id":"batch_req_v1_38e7bf9ee0470d457bb3f1dd9ff57f0e_1","custom_id":"b",'
    row += '"response":{"status_code":200},"error":null}\n'
    (tmp_path / "out").write_text(row)
    assert await run([LINES[1]], send=None) == [json.loads(row)]


@pytest.mark.parametrize("content", [b"notes", b"notes\n", b"\n", b"\0\0", b'{"id":"batch_req_1"}\n', None, -1, -9])
async def test_an_unrelated_file_is_left_as_it_is(run, tmp_path, content):
    if not isinstance(cut := content, bytes):  # the output of another batch, whole or not
        await run([line("a", prompt="another")])
        content = (tmp_path / "out").read_bytes()[:cut]
    (tmp_path / "out").write_bytes(content)
    with pytest.raises(ConfigError, match="is not this input's output"):
        await run(LINES)
    assert (tmp_path / "out").read_bytes() == content


async def test_two_runs_cannot_share_an_output_and_the_input_is_no_output(run, tmp_path):
    await run(LINES)
    with open_journal(tmp_path / "in", tmp_path / "out"), pytest.raises(ConfigError, match="Another batch"):
        await run(LINES)
    with pytest.raises(ConfigError, match="is the input"):
        open_journal(tmp_path / "in", tmp_path / "in").__enter__()


async def test_it_backs_off_on_429_and_loses_nothing(run):
    num_open, refusals = [0], []

    async def narrow(call):
        if num_open[0] >= 4:
            refusals.append(call)
            return HttpResponse(429, {"retry-after": "0"}, b"{}")
        num_open[0] += 1
        await asyncio.sleep(0.005)
        num_open[0] -= 1
        return await echo(call)

    found = await run([line(number) for number in range(200)], narrow, 64)
    assert sorted((row["custom_id"], row["error"]) for row in found) == [(number, None) for number in range(200)]
    assert 0 < len(refusals) < 400


@pytest.mark.parametrize(
    "answer",
    [
        None,
        HttpResponse(401, {}, b"{}"),
        HttpResponse(500, {}, b"<html>"),
        HttpResponse(503, {}, b'{"error": {"code": "unavailable"}}'),
    ],
)
async def test_a_server_that_is_away_costs_no_line(run, monkeypatch, answer):
    async def away(call):
        if answer is None:
            raise ConnectionError
        return answer

    monkeypatch.setattr(runner, "RETRY_DELAYS_S", (0, 0))
    with pytest.raises(ConfigError):
        await run(LINES, away)
    assert [row["error"] for row in await run(LINES)] == [None] * 3


def test_it_starts_the_models_that_the_input_names(tiny_folder, tmp_path):
    asked = [line("a", model=str(tiny_folder), prompt="one", max_tokens=3), line("b", model="./absent", prompt="one")]
    (tmp_path / "in").write_text("\n".join(asked))
    subprocess.run([*BATCH, "in", "-o", "out", "--cache-dir", "cache"], cwd=tmp_path, check=True, timeout=300)
    assert {row["custom_id"]: row["response"]["status_code"] for row in rows(tmp_path / "out")} == {"a": 200, "b": 404}
