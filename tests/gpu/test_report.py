"""`make test-gpu` and its report, with stand-ins for the GPU, the suites and the benchmark."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.gpu import report

ROOT = Path(__file__).parents[2]
PASSES = "def test_good(): pass\n"
SKIPS = "import pytest\ndef test_absent(): pytest.skip('needs a unicorn')\n"
FAILS = "def test_bad(): assert False\ndef test_broken(no_such_fixture): pass\n"


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def make_test_gpu(folder, nvidia_smi):
    """Runs the target with a Python and a pip that only note how they were called."""
    script(folder / "nvidia-smi", nvidia_smi)
    for name in ("python", "pip"):
        script(folder / "venv" / "bin" / name, f'echo {name} "$@" >> {folder}/calls')
    command = ["make", "test-gpu", f"GPU_VENV={folder}/venv", f"PYTHON={folder}/venv/bin/python", "MODEL=org/model"]
    environment = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "MAKEFLAGS": ""}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("nvidia_smi", ["exit 127", "echo No devices were found"])
def test_without_a_gpu_it_stops_before_installing(nvidia_smi, tmp_path):
    result = make_test_gpu(tmp_path, nvidia_smi)
    assert (result.returncode != 0, "needs an NVIDIA GPU" in result.stderr) == (True, True)
    assert not (tmp_path / "calls").exists()


def test_with_a_gpu_it_installs_once_and_runs_the_report(tmp_path):
    assert [make_test_gpu(tmp_path, "echo GPU 0: NVIDIA L4").returncode for _ in range(2)] == [0, 0]
    assert (tmp_path / "calls").read_text().splitlines() == [
        f"python -m venv {tmp_path}/venv",
        "pip install --editable .[dev,vllm]",
        *["python -m tests.gpu.report --model org/model"] * 2,
    ]


def test_it_stops_if_torch_cannot_use_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="finds no CUDA device"):
        report.main("org/model", tmp_path)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (PASSES + SKIPS, ["passed  Suite: 1 passed, 0 failed, 1 skipped", "skipped 1: needs a unicorn"]),
        (SKIPS, ["SKIPPED Suite: 0 passed, 0 failed, 1 skipped", "skipped 1: needs a unicorn"]),
        (PASSES + FAILS, ["FAILED  Suite: 1 passed, 2 failed, 0 skipped", "failed: test_bad", "failed: test_broken"]),
        ("", ["FAILED  Suite: 0 passed, 0 failed, 0 skipped", "pytest ended with status 5"]),
        ("import os\nos._exit(9)\n", ["FAILED  Suite: pytest ended with status 9 and no results"]),
    ],
)
def test_a_suite_passes_only_if_tests_ran_and_none_failed(source, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test_it.py").write_text(source)
    (tmp_path / "suite.xml").write_text("<testsuite><testcase name='from_an_earlier_run'/></testsuite>")
    status = report.finish("heading", [report.run_suite("Suite", ["test_it.py"], tmp_path)], tmp_path)
    assert [line.strip() for line in (tmp_path / "report.txt").read_text().splitlines()] == ["heading", *expected]
    assert (status == 0) == expected[0].startswith("passed")


def test_the_benchmark_gives_its_figures_or_its_error(tmp_path):
    code = "print('loading'); print('256 free: Endstop has 1.00x vllm')"
    good = report.run_benchmark([sys.executable, "-c", code], tmp_path)
    bad = report.run_benchmark([sys.executable, "-c", "raise MemoryError('no room')"], tmp_path)
    assert (good.status, good.details) == ("passed", ["256 free: Endstop has 1.00x vllm"])
    assert (bad.status, bad.details) == ("FAILED", ["MemoryError: no room"])
