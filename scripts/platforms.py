"""Run smoke.py under the oldest and the newest Python that can be had or, with --wine, under Windows' Python.

Run it with the Python of .venv-test, which has uv. Further Pythons come from conda-forge if micromamba is installed.
--wine needs micromamba, and Debian's wine and wine64.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SMOKE = ROOT / "scripts" / "smoke.py"
OLDEST = (3, 11)
UV = [sys.executable, "-m", "uv", "--quiet"]
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*words: object, **environment: str) -> None:
    # Through a pipe, since Python under Wine cannot start with its output in a file.
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(list(map(str, words)), env=CLEAN | environment, text=True, errors="replace", **streams)
    print(done.stdout, end="")
    done.check_returncode()


def from_conda_forge(prefix: Path, *wanted: str) -> None:
    run("micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge", *wanted)


def find_pythons(scratch: Path) -> dict[tuple[int, ...], str]:
    """Each supported Python on this machine or on conda-forge, by its version."""
    paths = [shutil.which(f"python3.{minor}") for minor in range(OLDEST[1], 30)]
    paths += [sys.executable, shutil.which("python3", path=os.defpath)]
    for name, wanted in (("oldest", "python=3.11.0"), ("newest", "python")) if shutil.which("micromamba") else ():
        try:
            from_conda_forge(scratch / name, wanted)
            paths.append(str(scratch / name / "bin" / "python"))
        except subprocess.CalledProcessError:
            print(f"conda-forge did not give {wanted}, so it is not tried.")
    found = {}
    for path in filter(None, paths):
        answer = subprocess.run([path, "-c", "import sys; print(*sys.version_info[:3])"], capture_output=True)
        if (version := tuple(map(int, answer.stdout.split()))) >= OLDEST:
            found[version] = path
    return found


def try_pythons(scratch: Path) -> None:
    """The oldest Python also gets the oldest dependencies that ckport allows."""
    pythons = find_pythons(scratch)
    for version, resolution in ((min(pythons), "lowest-direct"), (max(pythons), "highest")):
        python = scratch / resolution / "bin" / "python"
        run(*UV, "venv", "--python", pythons[version], scratch / resolution)
        run(*UV, "pip", "install", "--python", python, "--resolution", resolution, ROOT)
        run(python, SMOKE)


def try_wine(scratch: Path) -> None:
    home, site = scratch / "python", scratch / "site"
    from_conda_forge(home, "--platform", "win-64", "python=3.12")
    windows = ["--python-platform", "x86_64-pc-windows-msvc", "--python-version", "3.12"]
    run(*UV, "pip", "install", *windows, "--target", site, ROOT, "numpy<2.3")  # later ones need calls that Wine lacks
    environment = {
        "PYTHONPATH": f"Z:{site}",
        "WINEPATH": f"Z:{home}/Library/bin",
        "WINEPREFIX": str(scratch / "wine"),
        "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase=n,b",  # Windows' own C library comes with this Python
        "WINEDEBUG": "-all",
    }
    try:
        run("wine", home / "python.exe", f"Z:{SMOKE}", **environment)
    finally:
        run("wineserver", "--wait", **environment)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wine", action="store_true")
    attempt = try_wine if parser.parse_args().wine else try_pythons
    with tempfile.TemporaryDirectory() as directory:
        attempt(Path(directory))
