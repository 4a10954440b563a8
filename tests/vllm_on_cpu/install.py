"""Puts the makers' vLLM wheel, less what needs CUDA, into the environment that runs this.

Its argument is the Python of the main environment, whose packages this one then sees too.
"""

import subprocess
import sys
import sysconfig
import tomllib
from importlib import invalidate_caches, metadata
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
NEEDS_CUDA = ("torch", "nv", "pynv", "flashinfer", "tilelang", "quack", "tokenspeed", "humming")
GPU_LOADERS = ("fastsafetensors", "instanttensor")
NEEDS_TRITON = ("xgrammar", "compressed-tensors")  # to be installed, though not to be imported
NIXL = ("nixl==1.5.2", "nixl-cu12==1.5.2")  # it moves pages between CPUs too


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *arguments], check=True)


def main(main_python):
    find_packages = [main_python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    shared = subprocess.check_output(find_packages, text=True).strip()
    (Path(sysconfig.get_path("purelib")) / "main.pth").write_text(f"import site; site.addsitedir({shared!r})\n")

    pip("--no-deps", *tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["vllm"])
    invalidate_caches()
    wanted = [line for line in metadata.requires("vllm") if not line.lower().startswith(NEEDS_CUDA + GPU_LOADERS)]
    wanted = [line for line in wanted if "extra ==" not in line]
    pip("--no-deps", "--editable", str(HERE), *(line for line in wanted if line.startswith(NEEDS_TRITON)))
    pip("--no-deps", *NIXL)
    rest = [line for line in wanted if not line.startswith(NEEDS_TRITON)]
    pip("--no-warn-conflicts", "--constraint", str(ROOT / "constraints.txt"), "loguru", *rest)


if __name__ == "__main__":
    main(sys.argv[1])
