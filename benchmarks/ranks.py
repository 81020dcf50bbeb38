"""Joining the files of ZeRO-3's and FSDP's ranks into one safetensors file, beside `cp` and a plain torch script.

Usage: python benchmarks/ranks.py DIRECTORY [--megabytes 2000] [--ranks 8] [--rounds 3] [--only LAYOUT]
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

from measure import CKPORT, Bench, once, row, table

RANK_FILES = [sys.executable, str(Path(__file__).with_name("rank_files.py"))]
LAYOUTS = {"zero3": "ZeRO-3", "fsdp-rows": "FSDP, by rows", "fsdp-columns": "FSDP, by columns"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="a scratch directory with room for three copies")
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=LAYOUTS)
    options = parser.parse_args()
    bench = Bench(options.directory, options.rounds)
    source, ours, theirs = bench.directory / "ranks", bench.target("safetensors"), bench.out / "torch.safetensors"
    table("Source", "`cp`", "ckport", "Times `cp`", "Memory", "torch script", "Its memory")
    for layout in [options.only] if options.only else LAYOUTS:
        once([*RANK_FILES, "make", layout, source, options.ranks, options.megabytes])
        os.sync()
        commands = {
            "cp": ["cp", "-r", source, bench.out],
            "ckport": [*CKPORT, "convert", source, ours],
            "torch": [*RANK_FILES, "join", layout, source, theirs],
        }
        copy, ckport, script = bench.race(commands).values()
        bench.clear()
        for words in (commands["ckport"], commands["torch"], [*CKPORT, "diff", ours, theirs]):
            once(words)
        row(
            LAYOUTS[layout],
            f"{copy.seconds:.2f} s",
            f"{ckport.seconds:.2f} s",
            f"{ckport.seconds / copy.seconds:.1f}",
            f"{ckport.megabytes:.0f} MB",
            f"{script.seconds:.2f} s",
            f"{script.megabytes:.0f} MB",
        )
        shutil.rmtree(source)
    shutil.rmtree(bench.out)


if __name__ == "__main__":
    main()
