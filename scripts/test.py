"""Set up .venv-test with all that the tests need, and run them. Any arguments go to pytest."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / ".venv-test"
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
OVERLAYS = HOME / "overlays"


def run(*words: object) -> None:
    if status := subprocess.call([str(PYTHON), "-m", *map(str, words)], cwd=ROOT):
        raise SystemExit(status)


def install_environment() -> None:
    requirements = (ROOT / "tests/requirements.txt").read_text()
    wanted, stamp = requirements + (ROOT / "pyproject.toml").read_text(), HOME / "installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        venv.create(HOME, with_pip=True)
        # pip follows the machine's settings, which may offer a CPU build of torch; uv is far quicker for the rest.
        torch = next(line for line in requirements.splitlines() if line.startswith("torch=="))
        run("pip", "install", "--quiet", "--disable-pip-version-check", "uv", torch)
        run("uv", "pip", "install", "--quiet", "--python", PYTHON, "-r", "tests/requirements.txt", "-e", ".")
        stamp.write_text(wanted)


def install_overlay(requirements: Path) -> None:
    """A project that judges ckport, in a directory of its own. It shares the environment's JAX and TensorFlow."""
    overlay = OVERLAYS / requirements.stem
    wanted, stamp = requirements.read_text(), overlay / "installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        shutil.rmtree(overlay, ignore_errors=True)
        run("uv", "pip", "install", "--quiet", "--python", PYTHON, "--no-deps", "--target", overlay, "-r", requirements)
        stamp.write_text(wanted)


def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile the frameworks anew
    install_environment()
    for requirements in sorted(ROOT.glob("tests/projects/overlays/*.txt")):
        install_overlay(requirements)
    os.environ["CKPORT_TEST_OVERLAYS"] = str(OVERLAYS)  # with this set, a missing overlay fails its tests
    run("pytest", *(sys.argv[1:] or ["-q", "-n", "2", "--dist", "loadfile"]))


if __name__ == "__main__":
    main()
