import json
import subprocess
from pathlib import Path

import jsonschema

from tests.batches import BATCH, line, rows
from tests.waiting import eventually

SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}


def test_a_batch_killed_halfway_with_a_torn_row_goes_on_to_answer_each_line_once(server, tmp_path):
    source, output, names = tmp_path / "in.jsonl", tmp_path / "out.jsonl", [f"id-{number}" for number in range(60)]
    source.write_text(
        "\n".join(line(name, model="small", prompt=name, max_tokens=12, guided_json=SCHEMA) for name in names)
    )
    command = [*BATCH, source, "-o", output, "--url", server.url]
    with subprocess.Popen([*command, "--concurrency", "4"]) as process:
        eventually(lambda: output.exists() and output.read_bytes().count(b"\n") >= 30)
        process.kill()
    *kept, torn = output.read_bytes().splitlines(keepends=True)
    assert len(kept) < 59
    output.write_bytes(b"".join(kept) + torn[: len(torn) // 2])

    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert output.read_bytes().startswith(b"".join(kept))
    assert sorted(row["custom_id"] for row in rows(output)) == sorted(names)
    for row in rows(output):
        jsonschema.validate(json.loads(row["response"]["body"]["choices"][0]["text"]), SCHEMA)
    assert all(words in result.stderr for words in ("60/60", "req/s", "60 rows, of which 0 are errors"))


def test_a_batch_takes_every_route(server, tmp_path):
    example = (Path(__file__).parents[2] / "examples/batch.jsonl").read_text()
    lines = [
        example.replace("ibm-granite/granite-4.0-350m", "small").replace(
            "sentence-transformers/all-MiniLM-L6-v2", "embedder"
        ),
        line("classify", "/v1/classify", input="Good"),
        line("score", "/v1/score", text_1="a", text_2="b"),
        line("rerank", "/v1/rerank", query="a", documents=["b"]),
        line("tokenize", "/tokenize", model="small", prompt="a"),
        line("streamed", model="small", prompt="a", max_tokens=1, stream=True),
        line("refused", model="small", prompt="a", top_p=2),
    ]
    (tmp_path / "in").write_text("\n".join(lines))
    subprocess.run([*BATCH, tmp_path / "in", "-o", tmp_path / "out", "--url", f"{server.url}/v1"], check=True)
    (refused,) = (row for row in rows(tmp_path / "out") if row["error"])
    assert (refused["custom_id"], refused["response"]["status_code"]) == ("refused", 400)
    assert refused["error"]["message"].startswith(f"Line {refused['error']['line']}: top_p is 2")
    assert len(rows(tmp_path / "out")) == example.count("\n") + 6
