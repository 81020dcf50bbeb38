"""Use an installed ckport as a new user would. It needs nothing else, so it runs under any Python on any system."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import ckport

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "old_run"
SUFFIXES = ["safetensors", "pt", "npz", "msgpack", "pkl", "pkl.gz", "orbax"]


def run(*words: object, status: int = 0) -> None:
    done = subprocess.run([sys.executable, "-m", "ckport", *map(str, words)], capture_output=True, text=True)
    if done.returncode != status:
        raise SystemExit(f"ckport {' '.join(map(str, words))} gave {done.returncode}, not {status}:\n{done.stderr}")


def check_commands() -> None:
    run("convert", EXAMPLE, "model.safetensors", "-t", "linen-variables")
    run("inspect", "model.safetensors", "--stats")
    run("diff", EXAMPLE, "model.safetensors", "-t", "linen-variables")
    run("convert", EXAMPLE, "model.safetensors", status=2)
    Path("ckport.toml").write_text('[[migration]]\nsrc = "*.safetensors"\ndst = "new/{stem}.pt"\n')
    run("migrate")
    run("migrate", "--check")


def check_formats() -> None:
    """Each is written anew, over itself, and from itself. One tensor is large enough to go to other threads."""
    tree = {"large": np.arange(1 << 20, dtype="f4").reshape(1024, 1024), "small": np.ones((2, 3), "f4")}
    for name in [*(f"x.{suffix}" for suffix in SUFFIXES), "shards/"]:
        format = "safetensors shard=1MB" if name.endswith("/") else None
        for _ in range(2):
            ckport.save(tree, name, format=format, overwrite=True)
        ckport.convert(name, name, transforms=["transpose 1,0", "cast float64"], dst_format=format, overwrite=True)
        found = ckport.load(name)
        assert all(np.array_equal(found[key], array.T) for key, array in tree.items()), name


def check_runs() -> None:
    for format in ("torch", "orbax"):
        for step in (1, 2, 3):
            ckport.save({"w": np.full(2, step)}, format, format=f"{format} step={step} keep=2")
        ckport.convert(format, format, step="all", dst_format=format, overwrite=True)
        assert ckport.steps(format) == [2, 3], format
    for format in ("flax", "orbax", "flax"):  # a file and a directory take each other's name
        ckport.save({"w": np.ones(2)}, "flax", format=f"{format} step=1", overwrite=True)
    assert os.path.isfile("flax/checkpoint_1")


def main() -> None:
    start, scratch = os.getcwd(), tempfile.mkdtemp()
    os.chdir(scratch)
    check_commands()
    check_formats()
    check_runs()
    assert not list(Path().rglob(".ckport-*")), "a staging directory was left"
    os.chdir(start)
    shutil.rmtree(scratch)  # on Windows this fails if a file is still open
    print(f"ckport works under Python {platform.python_version()} on {sys.platform}.")


if __name__ == "__main__":
    main()
