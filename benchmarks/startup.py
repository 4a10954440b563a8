"""The time until `endstop serve` is healthy, beside an earlier release's, with the models and kernels on disk.

git worktree add ../earlier 5a4df33 && python -m benchmarks.startup ../earlier
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.server import running
from endstop_cli.environment import free_ports
from endstop_cli.serve_config import ServeConfig

_ROOT = Path(__file__).parents[1]


def _start(checkout: Path, models: list[str], cache: Path) -> tuple[float, float]:
    """Returns the seconds until the server is healthy, and its GiB of PSS then."""
    (port,) = free_ports(1)
    command = ["env", f"PYTHONPATH={checkout}", sys.executable, "-P", "-m", "endstop_cli", "serve", *models]
    with running([*command, "--port", str(port), "--cache-dir", str(cache)], port, cache.with_suffix(".log")) as server:
        return server.startup_s, server.memory_gib("pss")


def main(earlier: Path, models: list[str], rounds: int) -> None:
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for index in range(1 + rounds):
            old_s, old_gib = _start(earlier.resolve(), models, Path(folder, "old"))
            new_s, new_gib = _start(_ROOT, models, Path(folder, "new"))
            ratios.append(new_s / old_s)
            print(
                f"{'cache_dir filled' if index else 'cache_dir empty'}: {new_s:.1f} s against {old_s:.1f} s, "
                f"{ratios[-1]:.2f}x; {new_gib:.2f} GiB against {old_gib:.2f}",
                flush=True,
            )
    print(f"cache_dir filled: {statistics.median(ratios[1:]):.2f}x ({min(ratios[1:]):.2f} to {max(ratios[1:]):.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", type=Path, help="A checkout of the earlier release")
    parser.add_argument("--models", nargs="+", default=[it["id"] for it in ServeConfig.read(None).validated_models()])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    main(args.earlier, args.models, args.rounds)
