"""lm-eval's log-likelihoods through the server, against its own transformers backend, on a small generated task.

pip install 'lm-eval[api]' accelerate; python -m benchmarks.lm_eval_check
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.server import SMALL_MODEL, endstop_serve
from endstop.models.checkpoint import Checkpoint


def _write_task(folder: Path) -> None:
    sums = [
        {"question": f"Q: What is {a} plus {b}?\nA:", "choices": [str(a + b), str(a + b + 7), "naïve 🦜"], "label": 0}
        for a in range(3, 8)
        for b in (1, 12, 40, 95)
    ]
    (folder / "sums.jsonl").write_text("\n".join(map(json.dumps, sums)))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "sums.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "sums.yaml").write_text(yaml.safe_dump(task))


def _evaluate(folder: Path, backend: str, settings: str) -> list[tuple[float, str]]:
    """Each continuation's log-likelihood, and whether it is the greedy one."""
    command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", settings, "--device", "cpu"]
    command += [
        "--tasks",
        "sums",
        "--include_path",
        ".",
        "--batch_size",
        "4",
        "--log_samples",
        "--output_path",
        backend,
    ]
    subprocess.run(command, cwd=folder, check=True)
    (samples,) = (folder / backend).rglob("samples_*.jsonl")
    rows = map(json.loads, samples.read_text().splitlines())
    return [(float(score), str(is_greedy)) for row in rows for score, is_greedy in row["filtered_resps"]]


if __name__ == "__main__":
    weights = Checkpoint(SMALL_MODEL).weights_folder()
    with tempfile.TemporaryDirectory() as path, endstop_serve(Path(path), SMALL_MODEL) as server:
        _write_task(Path(path))
        remote = f"model={SMALL_MODEL},base_url={server.url}/v1/completions,tokenizer={weights}"
        ours = _evaluate(Path(path), "local-completions", remote)
        theirs = _evaluate(Path(path), "hf", f"pretrained={weights},dtype=float32")
    pairs = list(zip(ours, theirs, strict=True))
    print(f"{len(pairs)} log-likelihoods differ by at most {max(abs(a[0] - b[0]) for a, b in pairs):.1e}")
    print(f"{sum(a[1] == b[1] for a, b in pairs)} agree on being greedy")
