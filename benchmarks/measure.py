"""Timing whole processes, interleaved, on a noisy machine."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

CKPORT = [str(Path(sys.executable).with_name("ckport"))]
LIBRARIES = [sys.executable, str(Path(__file__).with_name("libraries.py"))]
SUFFIXES = {
    "safetensors": ".safetensors",
    "torch": ".pt",
    "flax": ".msgpack",
    "npz": ".npz",
    "pickle": ".pkl",
    "trax": ".pkl",
    "orbax": ".orbax",
}


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # peak RSS


def once(words):
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    errors = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{' '.join(map(str, words))} failed:\n{errors.decode()}")
    return Cost(time.perf_counter() - started, usage.ru_maxrss * (1e-6 if sys.platform == "darwin" else 1024e-6))


class Bench:
    def __init__(self, directory, rounds):
        self.directory, self.rounds = Path(directory).resolve(), rounds
        self.out = self.directory / "out"

    def source(self, workload, format):
        """A workload as the format's own library saves it. It is made once."""
        path = self.directory / f"{workload}-{format}{SUFFIXES[format]}"
        if not path.exists():
            self.directory.mkdir(parents=True, exist_ok=True)
            once([*LIBRARIES, "make", workload, format, path])
            os.sync()
        return path

    def target(self, format):
        return self.out / f"result{SUFFIXES[format]}"

    def race(self, commands, rounds=None):
        """The least time and the most memory of each command. The order rotates, and each writes to a new directory."""
        costs = {name: [] for name in commands}
        for number in range(rounds or self.rounds):
            names = list(commands)
            for name in names[number % len(names) :] + names[: number % len(names)]:
                self.clear()
                costs[name].append(once(commands[name]))
        return {
            name: Cost(min(c.seconds for c in each), max(c.megabytes for c in each)) for name, each in costs.items()
        }

    def clear(self):
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir(parents=True)


def table(*heading):
    print(f"\n| {' | '.join(heading)} |\n|{'---|' * len(heading)}", flush=True)


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)
