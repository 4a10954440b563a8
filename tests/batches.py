"""Batch files, and the command that runs them."""

import json
import sys

BATCH = [sys.executable, "-m", "endstop_cli", "batch"]


def line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def rows(path):
    return [json.loads(row) for row in path.read_bytes().splitlines() if row]
