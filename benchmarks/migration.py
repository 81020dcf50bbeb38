"""Time `ckport migrate` on many small checkpoints, against one `ckport convert` command for each.

Usage: python benchmarks/migration.py [--count 1000] [--directory DIR]
"""

import argparse
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MANIFEST = '[[migration]]\nsrc = "old/*.pkl"\ndst = "new/{stem}.safetensors"\n'


def timed(directory: Path, commands: list[list[str]]) -> tuple[float, float, str]:
    """Wall seconds, CPU seconds, and the last line of output."""
    started, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    for words in commands:
        output = subprocess.check_output([sys.executable, "-m", "ckport", *words], cwd=directory, text=True)
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return time.perf_counter() - started, cpu, output.splitlines()[-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--directory", help="on the disk to measure; by default, the temporary one")
    arguments = parser.parse_args()
    names, random = [f"model{number:04}" for number in range(arguments.count)], np.random.default_rng(0)
    with tempfile.TemporaryDirectory(dir=arguments.directory) as temporary:
        root = Path(temporary)
        (root / "old").mkdir()
        (root / "ckport.toml").write_text(MANIFEST)
        for name in names:
            layers = {
                f"Dense_{n}": {"kernel": random.random((32, 32), np.float32), "bias": random.random(32, np.float32)}
                for n in range(4)
            }
            (root / "old" / f"{name}.pkl").write_bytes(pickle.dumps(layers))

        first, again = timed(root, [["migrate"]]), timed(root, [["migrate"]])
        each = timed(root, [["convert", f"old/{name}.pkl", f"each/{name}.safetensors"] for name in names])
        assert (first[2], again[2]) == (f"{len(names):,} converted.", f"{len(names):,} up to date.")
        for name in os.listdir(root / "each"):
            assert (root / "each" / name).read_bytes() == (root / "new" / name).read_bytes()

    for label, (wall, cpu, _) in {"convert, one by one": each, "migrate": first, "migrate again": again}.items():
        print(f"{label:20} {wall:7.2f} s wall {cpu:7.2f} s CPU")
    print(f"migrate / convert: {first[0] / each[0]:.3f} (target: under 0.1)")
    print(f"again / migrate:   {again[0] / first[0]:.3f} (target: under 0.333)")
    return int(first[0] > each[0] / 10 or again[0] > first[0] / 3)


if __name__ == "__main__":
    sys.exit(main())
