"""What a real port does, beside `cp` and a torch script. Prints a table of docs/performance.md.

Usage: python benchmarks/ports.py DIRECTORY [JOB...] [--rounds 5] [--memory SIZE]
"""

import argparse
import os
import sys
from pathlib import Path

from measure import CKPORT, Bench, once, row, table

SCRIPT = [sys.executable, str(Path(__file__).with_name("port_script.py"))]
TRANSPOSE = "transpose 1,0 **/*_proj"
#: Each job's source, and its transforms.
JOBS = {
    "transpose": ("llama.safetensors", [TRANSPOSE]),
    "scan": ("llama.safetensors", [TRANSPOSE, "stack-layers layers.{} layers axis=1"]),
    "map": ("llama.safetensors", [f"map '{Path(__file__).with_name('scan.map')}'"]),
    "unscan": ("llama-scanned.orbax", ["unstack-layers layers layers/{} axis=1", TRANSPOSE]),
    "float16": ("llama.safetensors", ["cast float16"]),
    "float8": ("llama.safetensors", ["cast float8_e4m3fn"]),
}
SAME_WORK = {"map": "scan"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", help="where the model is kept; it needs 6 GB")
    parser.add_argument("jobs", nargs="*", help=f"some of {', '.join(JOBS)}; by default, all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", help="passed to ckport")
    arguments = parser.parse_args()
    bench = Bench(arguments.directory, arguments.rounds)
    home, target = bench.directory, bench.target("safetensors")
    if not (home / "llama-scanned.orbax").exists():
        home.mkdir(parents=True, exist_ok=True)
        once([*SCRIPT, "make", home / "llama.safetensors", home / "llama-scanned.orbax"])
        os.sync()
    table("Job", "`cp`", "ckport", "Script", "Against the script", "RSS", "Script's RSS")
    for job in arguments.jobs or JOBS:
        source, transforms = JOBS[job]
        options = [word for spec in transforms for word in ("-t", spec)]
        if arguments.memory:
            options += ["--memory", arguments.memory]
        commands = {
            "cp": ["cp", home / "llama.safetensors", target],
            "ckport": [*CKPORT, "convert", home / source, target, *options],
            "script": [*SCRIPT, SAME_WORK.get(job, job), home / source, target],
        }
        cp, ours, script = bench.race(commands).values()
        row(
            job,
            f"{cp.seconds:.2f} s",
            f"{ours.seconds:.2f} s ({ours.seconds / cp.seconds:.1f} cp)",
            f"{script.seconds:.2f} s",
            f"{script.seconds / ours.seconds:.1f}x",
            f"{ours.megabytes:.0f} MB",
            f"{script.megabytes / 1000:.1f} GB",
        )
    bench.clear()


if __name__ == "__main__":
    main()
