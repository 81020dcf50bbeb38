"""ckport beside `cp` and the libraries' own script. Prints the tables of docs/performance.md.

Usage: python benchmarks/speed.py DIRECTORY [SECTION...] [--rounds 5] [--chart FILE.svg]
"""

import argparse
import sys

import chart
from measure import CKPORT, LIBRARIES, SUFFIXES, Bench, row, table

PAIRS = [
    ("torch", "safetensors"),
    ("safetensors", "torch"),
    ("flax", "safetensors"),
    ("npz", "flax"),
    ("pickle", "npz"),
    ("orbax", "safetensors"),
    ("flax", "orbax"),
]
FORMATS = [name for name in SUFFIXES if name != "trax"]


def contenders(bench, workload, source, target):
    src, dst = bench.source(workload, source), bench.target(target)
    return {
        "ckport": [*CKPORT, "convert", src, dst, "--to", target],
        "script": [*LIBRARIES, "convert", source, src, target, dst],
    }


def copy(bench):
    return ["cp", bench.source("large", "safetensors"), bench.out / "copy"]


def large(bench):
    table("Large", "`cp`", "ckport", "`--no-verify`", "Script", "Against the script", "RSS", "Script's RSS")
    bars = {}
    for pair in PAIRS:
        commands = contenders(bench, "large", *pair)
        cp, ours, script, unverified = bench.race(
            {"cp": copy(bench), **commands, "unverified": [*commands["ckport"], "--no-verify"]}
        ).values()
        times = [f"{each.seconds:.2f} s ({each.seconds / cp.seconds:.2f} cp)" for each in (ours, unverified)]
        rest = f"{script.seconds:.1f} s", f"{script.seconds / ours.seconds:.1f}x", f"{ours.megabytes:.0f} MB"
        row(" → ".join(pair), f"{cp.seconds:.2f} s", *times, *rest, f"{script.megabytes / 1000:.1f} GB")
        bars[" → ".join(pair)] = {"cp": cp.seconds, "ckport, verified": ours.seconds, "the script": script.seconds}
    return bars


def many(bench):
    table("Many", "ckport", "Script", "Against the script", "RSS")
    for pair in PAIRS:
        ours, script = bench.race(contenders(bench, "many", *pair)).values()
        times = f"{ours.seconds:.2f} s", f"{script.seconds:.2f} s", f"{script.seconds / ours.seconds:.1f}x"
        row(" → ".join(pair), *times, f"{ours.megabytes:.0f} MB")


def matrix(bench):
    table("Large, from \\ to", "`cp`", *SUFFIXES)
    for source in SUFFIXES:
        commands = {target: contenders(bench, "large", source, target)["ckport"] for target in SUFFIXES}
        cp, *costs = bench.race({"cp": copy(bench), **commands}, rounds=min(bench.rounds, 2)).values()
        row(source, f"{cp.seconds:.2f} s", *(f"{cost.seconds:.2f} s, {cost.megabytes:.0f} MB" for cost in costs))


def start(bench):
    table("Command", "Time", "Against `import numpy`")
    commands = {'python -c "import numpy"': [sys.executable, "-c", "import numpy"]}
    commands |= {f"ckport {word}": [*CKPORT, word] for word in ("--help", "plugins")}
    commands |= {f"ckport inspect large.{name}": [*CKPORT, "inspect", bench.source("large", name)] for name in SUFFIXES}
    costs = bench.race(commands, rounds=2 * bench.rounds)
    for name, cost in costs.items():
        row(f"`{name}`", f"{1000 * cost.seconds:.0f} ms", f"{cost.seconds / next(iter(costs.values())).seconds:.2f}")


def compute(bench):
    table("Large", "ckport", "RSS", "The torch script")
    commands = contenders(bench, "large", "torch", "safetensors")
    compare = [*CKPORT, "diff", bench.source("large", "torch"), bench.source("large", "npz")]
    cast, script, diff = bench.race(
        {
            "cast": [*commands["ckport"], "-t", "cast bfloat16"],
            "script": [*commands["script"], "bfloat16"],
            "diff": compare,
        }
    ).values()
    row(
        "`cast bfloat16`, torch → safetensors",
        f"{cast.seconds:.2f} s",
        f"{cast.megabytes:.0f} MB",
        f"{script.seconds:.2f} s",
    )
    row("`diff`, torch and npz", f"{diff.seconds:.2f} s", f"{diff.megabytes:.0f} MB", "")


def load(bench):
    table("`load`", "Large", "Its library", "Many", "Its library")
    for name in FORMATS:
        cells = []
        for source in (bench.source(workload, name) for workload in ("large", "many")):
            ours = [sys.executable, "-c", "import sys, ckport; ckport.load(sys.argv[1])", source]
            cells += bench.race({"ours": ours, "theirs": [*LIBRARIES, "load", name, source]}).values()
        row(name, *(f"{cost.seconds:.2f} s" for cost in cells))


def main():
    sections = {each.__name__: each for each in (large, many, matrix, start, compute, load)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", help="where the workloads are kept; it needs 20 GB")
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(sections)}; by default, all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", metavar="FILE.svg", help="draw the section `large`")
    arguments = parser.parse_args()
    bench = Bench(arguments.directory, arguments.rounds)
    results = {name: sections[name](bench) for name in arguments.sections or sections}
    bench.clear()
    if arguments.chart:  # last, since each process starts with the peak memory of this one
        chart.draw(results["large"], arguments.chart)


if __name__ == "__main__":
    main()
