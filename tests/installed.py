"""Installs a copy of this checkout as a user would, into an environment that borrows this one's dependencies."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
_KERNELS = "endstop/engines/native/kernels"


def install(source, folder):
    """Installs from a "wheel" or from "git", deletes the checkout, and returns the `endstop` command."""
    checkout, home = folder / "checkout", folder / "venv"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "--wheel-dir", folder, checkout], check=True)
        (target,) = folder.glob("*.whl")
    else:
        git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            subprocess.run([*git, *step], check=True)
        target = f"git+file://{checkout}"
    venv.create(home, symlinks=True)
    # The link to the checkout is a .pth file among the borrowed packages, which this does not follow.
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    fresh = ["--ignore-installed", "--no-compile", *offline]
    subprocess.run([home / "bin/python", *pip[1:], "install", *fresh, target], check=True)
    shutil.rmtree(checkout)
    where = subprocess.check_output([home / "bin/python", "-c", "import graphs; print(graphs.__file__)"], cwd=folder)
    assert where.decode().startswith(str(home))

    # It shares the checkout's compiled kernels. Numba knows them by their source file's time.
    for source_file in (ROOT / _KERNELS).glob("*.py"):
        shutil.copystat(source_file, packages / _KERNELS / source_file.name)
    (ROOT / _KERNELS / "__pycache__").mkdir(exist_ok=True)
    (packages / _KERNELS / "__pycache__").symlink_to(ROOT / _KERNELS / "__pycache__")
    for stray in ("graphs.py", "deployments.py"):  # in the folder that it is run from
        (folder / stray).write_text("raise SystemExit('not ours')")
    return home / "bin/endstop"
