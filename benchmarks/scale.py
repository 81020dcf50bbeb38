"""A 20 GB checkpoint, one 5 GB tensor and 200,000 tensors, beside the same at a tenth of the size.

Usage: python benchmarks/scale.py DIRECTORY [WORKLOAD...]      It needs 45 GB of disk and 20 GB of memory.

Each result is then loaded by its format's own library, which compares a sample of tensors with the source's.
"""

import json
import math
import random
import sys

from measure import CKPORT, Bench, once, row, table

# The number of tensors, the float32 elements of each, and the targets.
# Only some libraries load more than fits in memory.
WORKLOADS = {
    "2GB": (40, 12_500_000, ["safetensors", "torch", "npz"]),
    "20GB": (400, 12_500_000, ["safetensors", "torch", "npz"]),
    "5GB-tensor": (1, 1_250_000_000, ["safetensors", "torch", "npz", "flax", "pickle", "orbax"]),
    "20k-tensors": (20_000, 1024, ["safetensors", "torch", "npz", "flax", "pickle", "orbax"]),
    "200k-tensors": (200_000, 1024, ["safetensors", "torch", "npz", "flax", "pickle", "orbax"]),
}


def make(path, count, elements):
    """A safetensors file, written without ckport and without holding it."""
    size, block = 4 * elements, random.Random(0).randbytes(1_000_003)  # a prime, so that no two tensors are alike
    header = {
        f"t{n}": {"dtype": "F32", "shape": [elements], "data_offsets": [n * size, (n + 1) * size]} for n in range(count)
    }
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _ in range(math.ceil(count * size / len(block))):
            file.write(block)
        file.truncate(8 + len(text) + count * size)


def check(source, format, result):
    import libraries
    import numpy as np
    import safetensors

    theirs = safetensors.safe_open(source, "np")
    if format == "safetensors":
        opened = safetensors.safe_open(result, "np")
        names, get = opened.keys(), opened.get_tensor
    else:
        tree = np.load(result) if format == "npz" else libraries.load(format, result)
        names, get = list(tree), tree.__getitem__
    assert sorted(names) == sorted(theirs.keys())
    for name in {names[0], names[len(names) // 2], names[-1]}:
        found, wanted = np.asarray(get(name)).view("u4"), theirs.get_slice(name)
        assert list(found.shape) == wanted.get_shape()
        for start in range(0, len(found), 1 << 24):
            stop = min(start + (1 << 24), len(found))
            assert np.array_equal(found[start:stop], wanted[start:stop].view("u4"))


def main(directory, *workloads):
    bench = Bench(directory, rounds=1)
    table("Workload", "To", "Time", "For each", "RSS", "Bound")
    for name in workloads or WORKLOADS:
        count, elements, targets = WORKLOADS[name]
        bench.clear()
        source = bench.directory / "scale.safetensors"
        once([sys.executable, __file__, "--make", source, count, elements])  # apart, since a child inherits our RSS
        commands = {"`cp`": ["cp", source, bench.out / "copy"]} if count < 1000 else {}
        commands |= {target: [*CKPORT, "convert", source, bench.target(target)] for target in targets}
        for target, command in commands.items():
            cost = bench.race({target: command})[target]
            if target in targets:
                once([sys.executable, __file__, "--check", source, target, bench.target(target)])
            each = (
                f"{cost.seconds / (4e-9 * count * elements):.2f} s/GB"
                if count < 1000
                else f"{1e6 * cost.seconds / count:.0f} µs"
            )
            row(name, target, f"{cost.seconds:.1f} s", each, f"{cost.megabytes:.0f} MB", f"{64 + 0.003 * count:.0f} MB")
        source.unlink()
    bench.clear()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--make", path, count, elements]:
            make(path, int(count), int(elements))
        case ["--check", *words]:
            check(*words)
        case [directory, *workloads]:
            main(directory, *workloads)
        case _:
            raise SystemExit(__doc__)
